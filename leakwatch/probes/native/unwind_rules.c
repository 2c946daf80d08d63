/* Reads a library's .eh_frame, as the Linux Standard Base and DWARF's "Call Frame Information" describe it. Only what
 * compilers use at a call site is supported. Anything else ends the stack. */
#include "unwind.h"

#ifdef __aarch64__
enum { FRAME_POINTER = 29, STACK_POINTER = 31 };
#else
enum { FRAME_POINTER = 6, STACK_POINTER = 7 };
#endif

/* Version 1, and a sorted table of 32-bit offsets from the header: what every linker writes. */
#define USUAL_HEADER 0x3B031B01
#define MOST_REMEMBERED 4
#define MOST_INSTRUCTION_BYTES 65536

enum {
    NOP = 0x00, ADVANCE_1 = 0x02, ADVANCE_2, ADVANCE_4, OFFSET_EXTENDED, RESTORE_EXTENDED, UNDEFINED, SAME_VALUE,
    IN_REGISTER, REMEMBER_STATE, RESTORE_STATE, DEFINE_BASE, DEFINE_BASE_REGISTER, DEFINE_BASE_OFFSET,
    OFFSET_EXTENDED_SIGNED = 0x11, SIGN_RETURN_ADDRESS = 0x2D, ARGUMENTS_SIZE,
    ADVANCE = 0x40, OFFSET = 0x80, RESTORE = 0xC0, /* with an operand in the lowest six bits */
};

typedef struct {
    Reader *reader;
    uint64_t code_factor, return_register;
    int64_t data_factor;
    uintptr_t location, target;
    UnwindRule rule, initial, remembered[MOST_REMEMBERED];
    int remembered_count;
} Program;

static uint64_t read_leb128(Reader *reader, bool is_signed) {
    uint64_t value = 0, byte = 0x80;
    int shift = 0;
    for (; byte & 0x80 && shift < 63; shift += 7) value |= ((byte = read_unsigned(reader, 1)) & 0x7F) << shift;
    return is_signed && byte & 0x40 ? value | ~0ull << shift : value;
}

static uint64_t read_number(Reader *reader) { return read_leb128(reader, false); }
static uintptr_t read_offset(Reader *reader) { return (uintptr_t)(int32_t)read_unsigned(reader, 4); }

static void set_saved_at(Program *program, uint64_t number, int64_t offset) {
    if (number == FRAME_POINTER) program->rule.frame_pointer_at = offset;
    if (number == program->return_register) program->rule.return_address_at = offset;
}

static void read_saved_at(Program *program, uint64_t number, bool is_signed) {
    set_saved_at(program, number, (int64_t)(read_leb128(program->reader, is_signed) * (uint64_t)program->data_factor));
}

static void restore(Program *program, uint64_t number) {
    set_saved_at(program, number, number == FRAME_POINTER ? program->initial.frame_pointer_at : program->initial.return_address_at);
}

static bool read_base_register(Program *program) {
    uint64_t number = read_number(program->reader);
    program->rule.is_from_frame_pointer = number == FRAME_POINTER;
    return number == FRAME_POINTER || number == STACK_POINTER;
}

/* Returns false for an instruction that is not supported. */
static bool run_instruction(Program *program) {
    Reader *reader = program->reader;
    uint64_t code = read_unsigned(reader, 1), operand = code & 0x3F;
    switch (code & 0xC0 ? code & 0xC0 : code) {
    case NOP: case SIGN_RETURN_ADDRESS: break;
    case ARGUMENTS_SIZE: read_number(reader); break;
    case ADVANCE: program->location += operand * program->code_factor; break;
    case ADVANCE_1: case ADVANCE_2: case ADVANCE_4:
        program->location += read_unsigned(reader, 1u << (code - ADVANCE_1)) * program->code_factor;
        break;
    case OFFSET: read_saved_at(program, operand, false); break;
    case OFFSET_EXTENDED: case OFFSET_EXTENDED_SIGNED:
        read_saved_at(program, read_number(reader), code == OFFSET_EXTENDED_SIGNED);
        break;
    case RESTORE: restore(program, operand); break;
    case RESTORE_EXTENDED: restore(program, read_number(reader)); break;
    case UNDEFINED: case SAME_VALUE: set_saved_at(program, read_number(reader), 0); break;
    case IN_REGISTER:
        set_saved_at(program, read_number(reader), 0);
        read_number(reader);
        break;
    case REMEMBER_STATE:
        if (program->remembered_count == MOST_REMEMBERED) return false;
        program->remembered[program->remembered_count++] = program->rule;
        break;
    case RESTORE_STATE:
        if (!program->remembered_count) return false;
        program->rule = program->remembered[--program->remembered_count];
        break;
    case DEFINE_BASE_REGISTER: return read_base_register(program);
    case DEFINE_BASE:
        if (!read_base_register(program)) return false;
        __attribute__((fallthrough));
    case DEFINE_BASE_OFFSET: program->rule.offset = (int64_t)read_number(reader); break;
    default: return false;
    }
    return true;
}

static bool run_until(Program *program, uintptr_t end) {
    Reader *reader = program->reader;
    if (end - reader->position > MOST_INSTRUCTION_BYTES) return false;
    while (reader->position < end && program->location <= program->target)
        if (!run_instruction(program) || reader->has_failed) return false;
    return true;
}

/* Runs the entry that many functions share, DWARF's CIE. Compilers begin its augmentation string with "z", which means
 * that it and each function's entry give the length of their extra data. */
static bool run_common_entry(Program *program, uintptr_t start) {
    Reader *reader = program->reader;
    reader->position = start;
    uintptr_t end = start + 4 + read_unsigned(reader, 4);
    reader->position += 4 + 1; /* its id and version */
    if (read_unsigned(reader, 1) != 'z') return false;
    while (reader->position < end && read_unsigned(reader, 1)) continue;
    program->code_factor = read_number(reader);
    program->data_factor = (int64_t)read_leb128(reader, true);
    program->return_register = read_number(reader);
    uint64_t extra_bytes = read_number(reader);
    reader->position += extra_bytes;
    return run_until(program, end);
}

/* The entry, DWARF's FDE, of the last function that starts at or before the address. 0 if there is none. */
static uintptr_t find_entry(Reader *reader, uintptr_t header, uintptr_t address) {
    reader->position = header;
    if (read_unsigned(reader, 4) != USUAL_HEADER) return 0;
    reader->position += 4;
    uintptr_t low = 0, high = read_unsigned(reader, 4), table = reader->position, found = 0;
    while (low < high && !reader->has_failed) {
        uintptr_t middle = (low + high) / 2;
        reader->position = table + 8 * middle;
        if (header + read_offset(reader) > address) high = middle;
        else low = middle + 1, found = header + read_offset(reader);
    }
    return found;
}

UnwindRule unwind_rule_at(Reader *reader, uintptr_t eh_frame_header, uintptr_t address) {
    const UnwindRule none = {.bits = 0};
    uintptr_t entry = reader->position = find_entry(reader, eh_frame_header, address);
    if (!entry) return none;
    uintptr_t end = entry + 4 + read_unsigned(reader, 4), common = entry + 4 - read_unsigned(reader, 4);
    /* If an entry's addresses are not 32-bit offsets, it fails the range check below, and ends the stack. */
    Program program = {reader, .location = entry + 8 + read_offset(reader), .target = address};
    if (address - program.location >= read_unsigned(reader, 4)) return none;
    uint64_t extra_bytes = read_number(reader);
    uintptr_t instructions = reader->position + extra_bytes;
    if (!run_common_entry(&program, common)) return none;
    program.initial = program.rule;
    reader->position = instructions;
    return run_until(&program, end) ? program.rule : none;
}

from leakwatch.cli import main

main(prog_name="leakwatch")

"""Takes the text of a long PDF, page by page, for a corpus."""

import random
import string
import tempfile

import pdfplumber
from pace import ADVISED, FIXED, steps

PAGES = 2000


def write_book(file):
    """The least that a reader takes for a PDF, with a few lines on each page."""
    kids = " ".join(f"{4 + 2 * page} 0 R" for page in range(PAGES))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {PAGES} /Kids [{kids}] /MediaBox [0 0 600 800] "
        "/Resources << /Font << /F 3 0 R >> >> >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for page in range(PAGES):
        lines = ("".join(random.choices(string.ascii_lowercase + " ", k=30)) for _ in range(3))
        text = "BT /F 10 Tf 14 TL 50 750 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
        objects.append(f"<< /Type /Page /Parent 2 0 R /Contents {5 + 2 * page} 0 R >>")
        objects.append(f"<< /Length {len(text)} >>\nstream\n{text}\nendstream")
    file.write(b"%PDF-1.4\n")
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{file.tell():010} 00000 n \n"
        file.write(f"{number} 0 obj\n{body}\nendobj\n".encode())
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{file.tell()}\n"
    file.write(f"{table}{trailer}%%EOF\n".encode())
    file.flush()


with tempfile.NamedTemporaryFile(suffix=".pdf") as file:
    write_book(file)
    with pdfplumber.open(file.name) as book:
        count, words = len(book.pages), 0
        for step in steps(pause=0.2):
            page = book.pages[step % count]
            words += len(page.extract_text().split())  # leaks
            if FIXED:
                page.close()
            if ADVISED == "remake" and step % 10 == 9:
                book.close()
                book = pdfplumber.open(file.name)

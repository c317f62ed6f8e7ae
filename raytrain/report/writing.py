"""Where a report goes."""

import os

from raytrain.errors import InputError
from raytrain.report.run_page import run_page
from raytrain.report.sweep_page import sweep_page
from raytrain.results import Run, Sweep, load
from raytrain.store.destinations import destination, names_a_folder, refuse_if_there
from raytrain.store.folder import Folder

REPORT = "report.html"


def write_report(
    run: Run | Sweep | str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> str:
    """Write a run's or a sweep's page to `out`, a file or a folder, and return where it is.

    The default is `report.html` in its own folder, the only file that is ever replaced.
    """
    found = run if isinstance(run, Run | Sweep) else load(run)
    own = found.folder / REPORT
    file = own if out is None else _file_at(os.fspath(out))
    if str(file) != str(own):
        refuse_if_there(file)
    page = sweep_page(found) if isinstance(found, Sweep) else run_page(found)
    file.parent.write(file.name, page.encode(errors="backslashreplace"))
    return str(file)


def _file_at(out: str) -> Folder:
    place = destination(out)
    if names_a_folder(out):
        return place / REPORT
    if not place.name.lower().endswith((".html", ".htm")):
        raise InputError(f"A report is a web page, so end {place} in .html, or in / for a folder.")
    return place

"""Where a report goes."""

import os

from raytrain.errors import InputError
from raytrain.report.run_page import run_page
from raytrain.report.sweep_page import sweep_page
from raytrain.results import Run, Sweep, load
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
        file.parent.probe()
        if file.parent.exists(file.name):
            raise InputError(f"{file} exists already. Delete it, or give another out.")
    page = sweep_page(found) if isinstance(found, Sweep) else run_page(found)
    file.parent.write(file.name, page.encode(errors="backslashreplace"))
    return str(file)


def _file_at(out: str) -> Folder:
    place = Folder(out)
    if out.partition("?")[0].endswith("/") or (place.is_local and os.path.isdir(place.path)):
        return place / REPORT
    if not place.name.lower().endswith((".html", ".htm")):
        raise InputError(f"A report is a web page, so end {place} in .html, or in / for a folder.")
    return place

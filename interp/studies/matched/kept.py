"""Small tables that are kept as they come, so that a comparison can go on where its models are lost."""

from collections.abc import Mapping
from typing import Any

from interp.results import storage
from interp.results.run import Run
from interp.results.tables import Tables
from interp.studies.identity_rules.verdicts import RULES_VERSION
from interp.studies.matched.design import Design
from interp.studies.matched.jobs import Place

_TABLES = ("search", "models", "log", "verdicts", "mechanisms", "strengths", "similarity")


class Kept:
    """The tables of the search, or of one seed. Neither depends on the number of seeds, or on the predictions."""

    def __init__(self, design: Design, place: Place, name: str, particulars: Mapping[str, Any]) -> None:
        arguments = design.model_dump(exclude={"seeds", "predictions"}) | dict(particulars)
        self._folder = place.inside("kept", name).folder
        self._run = Run("compare", arguments, self._folder, place.overwrite, design.files)
        if self.read() is None:
            if self._run.is_finished:  # so its verdicts are out of date
                self._run.overwrite = True
            self._run.check_folder(f"{table}.csv" for table in _TABLES)

    def read(self) -> Tables | None:
        """Return the tables if they are whole, of this very design, and judged by the current rules. Else give None."""
        if not self._run.is_finished:
            return None
        manifest, tables = storage.read_run(self._folder)
        if "verdicts" in tables and manifest.get("verdict_rules") != RULES_VERSION:
            return None
        return tables

    def write(self, tables: Tables) -> Tables:
        """Save the tables and return them as read back, so that a resumed comparison equals an unbroken one."""
        with self._run:
            self._run.finish(tables, {"verdict_rules": RULES_VERSION})
        _, saved = storage.read_run(self._folder)
        return saved

"""The error by which any stage of an export says that a model cannot have tables."""

from equi_export.package.errors import ExportError


class UnfitForTables(ExportError):
    """Its message is the reason, which the manifest gives if the export goes on without tables."""

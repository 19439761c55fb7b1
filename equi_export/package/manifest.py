"""What a package says about itself. docs/package.md describes each field."""

from typing import Any, Literal, TypedDict

from equi_export.package import fields


class Description(TypedDict, total=False):
    """What the manifest says about one input or output."""

    name: str
    dtype: str
    shape: list[int | str]
    number: bool


class TableFacts(TypedDict):
    shortest: float
    pairs: int
    intervals: int
    bytes: int
    stored: bool  # older packages lack it, and store their tables
    tolerance: float
    value_error: float
    slope_error: float


class FormFacts(TypedDict, total=False):
    registers: int
    spilled_bytes: int
    microseconds: float


class KernelChoice(TypedDict):
    kernel: str
    form: str
    chosen_by: Literal["time", "count"]
    tried: dict[str, FormFacts]


class Verification(TypedDict):
    errors: dict[str, float]
    shapes: list[list[list[int]]]


class Source(TypedDict):
    name: str
    sha256: str


class KnownAnswer(TypedDict):
    inputs: dict[str, list[Any]]
    outputs: dict[str, list[Any]]
    precision: str  # the narrowest float type in the package's arithmetic


class Manifest(TypedDict, total=False):
    """Older packages have only the fields of tests/stored/manifest-1.json."""

    format: int
    version: str
    kind: Literal["potential", "module"]
    source: Source
    checksum: str
    # Of a potential alone.
    cutoff: float
    layers: int
    local: bool
    elements: list[int]
    head: str | None
    heads: list[str]  # all that the model has
    has_energy: bool  # if not, its energies, forces and virials are zeros that mean nothing
    properties: list[str]  # the extra outputs that the model is made to predict
    totals: list[str]  # the extra outputs whose rows add up to the structure's value
    heat_flux: bool  # whether the archive has a second model, which gives centroid virials
    radial_form: str  # "tables" or "exact"
    radial_form_reason: str
    tables: TableFacts | None
    exchanges: list[int] | None
    dropped: dict[str, str]
    narrowed: dict[str, str]
    reference_energies: list[float]
    extra_inputs: list[dict[str, Any]]  # the fields of an `Input`
    descriptor_layers: list[list[int]] | None  # for each, its width and how many of its first columns are invariant
    known_answer: KnownAnswer
    # What it needs of a machine.
    torch: str
    platform: str
    cpu_arch: str
    cpu_features: list[str]
    device: str
    gpu_architecture: str | None
    # Its signature.
    dtype: str
    arguments: list[str]
    inputs: list[Description]
    outputs: list[Description]
    constants: dict[str, str]
    size_limits: list[int | str]
    # How it was built.
    backends: dict[str, str]
    fallback_ops: dict[str, int]
    kernel_forms: list[KernelChoice]  # of a CUDA package
    unfused_share: float
    verified: Verification | None


def is_local(manifest: Manifest) -> bool:
    """Whether an atom's energy depends only on what is within `layers` hops, so that structures can share a call."""
    return manifest.get("local", True)


def has_energy(manifest: Manifest) -> bool:
    return manifest.get("has_energy", True)


def extra_outputs_of(manifest: Manifest) -> list[str]:
    return [one["name"] for one in manifest["outputs"][len(fields.OUTPUTS) :] if manifest["kind"] == "potential"]

"""Every name that nucleospot stores. docs/stored.md says what each holds."""

FORMAT_VERSION = 1
RECORD = "nucleospot"  # in an element's attrs, a table's uns, and the store's attrs

# Measures, under RECORD in the store's attrs
MICRONS_PER_PIXEL = "microns_per_pixel"
SPOT_DIAMETER = "spot_diameter"

# Elements
SPOT_PROPORTIONS = "spot_proportions"
NUCLEUS_LABELS = "nucleus_labels"
NUCLEUS_BOUNDARIES = "nucleus_boundaries"
CELL_LABELS = "cell_labels"
CELL_BOUNDARIES = "cell_boundaries"
CELL_TABLE = "cell_table"
SPOT_TYPE_EXPRESSION = "spot_type_expression"

# Deconvolution
PROPORTIONS = "proportions"  # obsm of a plain AnnData
RNA_SHARE = "rna_share"
SIGNATURES = "signatures"
UNCERTAINTY = "uncertainty"
N_COUNTS = "n_counts"
FIT_QUALITY = "fit_quality"
SIGNATURE_GENES = "signature_genes"
UNEXPLAINED_GENES = "unexplained_genes"
GENE = "gene"  # this and the next two: the columns of UNEXPLAINED_GENES
UNEXPLAINED_COUNTS = "unexplained_counts"
UNEXPLAINED_SHARE = "unexplained_share"
SPOT_FIT = "fit"  # obsm of a plain AnnData: what the table has in obs
TYPES = "types"  # under DECONVOLUTION: the label behind each column
LEARNED = "learned"  # uns: holds the next four
MISMATCH = "mismatch"
ADAPTATION = "adaptation"
NEIGHBOUR_WEIGHT = "neighbour_weight"
CONCENTRATION = "concentration"
DECONVOLUTION = "deconvolution"  # uns of a plain AnnData
LABEL = "label"  # var: each type's label as the user gave it
SECTION = "section"
SPOT_ID = "spot_id"
STATUS = "status"
STATUS_OK = "ok"
STATUS_NO_COUNTS = "no_counts"

# Nuclei
SOURCE_ID = "source_id"

# Nucleus features: the record's parameters, then columns of the nucleus boundaries
FEATURES = "features"
TO_MICRONS = "to_microns"
SHAPE_FEATURES = ("area", "elongation", "solidity")
STAIN_FEATURES = ("stain_mean", "stain_spread", "stain_texture", "stain_rim", "ring_stain", "ring_spread")
EOSIN_FEATURES = ("eosin_mean", "ring_eosin")
NEIGHBOURHOOD_FEATURES = ("nearest_distance", "crowding", "alignment")
NEIGHBOUR_MEAN_FEATURES = ("area", "elongation", "stain_mean", "stain_spread", "ring_stain", "ring_eosin")
NEIGHBOUR_PREFIX = "neighbour_"

# Cells
CELL_COUNTS = "cell_counts"
N_NUCLEI = "n_nuclei"
STATUS_NO_NUCLEI = "no_nuclei"
STATUS_NO_POSITION = "no_position"
CELL_ID = "cell_id"
REGION = "region"
CELL_TYPE = "cell_type"
CONFIDENCE = "confidence"
ORIGIN = "origin"
SPOT = "spot"
SPATIAL = "spatial"
TYPE_PROBABILITIES = "type_probabilities"
CELL_TYPES = "cell_types"  # uns: the columns of TYPE_PROBABILITIES
CELL_TYPE_COLORS = "cell_type_colors"  # uns: one for each category of CELL_TYPE, as scanpy has them
TYPE_MODEL = "type_model"  # uns
EXPRESSION_MODEL = "expression_model"  # uns
TYPE_UNCERTAINTY = "type_uncertainty"
EXPRESSION_UNCERTAINTY = "expression_uncertainty"
PROPORTION = "proportion"
N_BINS = "n_bins"
MEASURED = "measured"
IMPUTED = "imputed"
UNASSIGNED = "unassigned"


def element_name(base: str, key_added: str | None = None, section: str | None = None) -> str:
    """The stored name of an element, with the user's prefix and the section's suffix.

    >>> element_name(CELL_LABELS, "ns", "B4")
    'ns_cell_labels_B4'
    """
    prefix = key_added.removesuffix("_") if key_added else None
    return "_".join(part for part in (prefix, base, section) if part)


def obsm_name(part: str, key_added: str | None = None) -> str:
    """Where a plain AnnData holds the proportions, or another part of that result.

    >>> obsm_name(PROPORTIONS), obsm_name(RNA_SHARE, "ns")
    ('proportions', 'ns_proportions_rna_share')
    """
    return element_name(PROPORTIONS, key_added, None if part == PROPORTIONS else part)

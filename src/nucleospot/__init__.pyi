from . import datasets as datasets
from . import get as get
from . import im as im
from . import io as io
from . import metrics as metrics
from . import pl as pl
from . import pp as pp
from . import tl as tl
from ._errors import NucleospotError as NucleospotError
from ._errors import NucleospotWarning as NucleospotWarning
from ._pipeline.runner import run as run

__version__: str

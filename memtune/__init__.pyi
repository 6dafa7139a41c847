from .errors import BudgetError as BudgetError
from .errors import MemtuneError as MemtuneError
from .reporting.project import load_table as load_table
from .tools.batch_size import max_batch_size as max_batch_size
from .tools.callback import MemoryCallback as MemoryCallback
from .tools.configuring import configure as configure
from .tools.estimating import estimate as estimate
from .tools.fitting import evaluate as evaluate
from .tools.fitting import fit as fit
from .tools.fitting import plan as plan
from .tools.fitting import predict as predict
from .tools.isolated import min_budget as min_budget
from .tools.isolated import run_isolated as run_isolated
from .tools.releasing import release as release
from .tools.tracking import track as track
from .tuning.algorithms import BayesianOptimization as BayesianOptimization
from .tuning.algorithms import GridSearch as GridSearch
from .tuning.algorithms import Hyperband as Hyperband
from .tuning.algorithms import RandomSearch as RandomSearch
from .tuning.optuna_search import OptunaSearch as OptunaSearch
from .tuning.oracles.base import Oracle as Oracle
from .tuning.tuner import Tuner as Tuner

__version__: str

from .errors import UsageError as UsageError
from .game.env import Env as Env
from .game.env import Events as Events
from .game.env import ExplicitEnv as ExplicitEnv
from .game.features import Features as Features
from .ltlf.monitor import Monitor as Monitor

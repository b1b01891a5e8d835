# lazy_loader parses this stub at run time and accepts only relative imports.
from .api.advice import apply_remedy as apply_remedy
from .api.audit import audit_contract as audit_contract
from .api.backtest import backtest as backtest
from .api.baseline import baseline as baseline
from .api.build import build_submission as build_submission
from .api.intake import check_isolated as check_isolated
from .api.intake import intake as intake
from .api.intake import participant_message as participant_message
from .api.rank import rank_teams as rank_teams
from .api.raw_metrics import metrics as metrics
from .api.score import score as score
from .api.scorer import Scorer as Scorer
from .api.skills import skill as skill
from .api.skills import standing as standing
from .api.stages import stage as stage
from .api.validate import check as check
from .api.validate import fix as fix
from .config.resolver import load_contract as load_contract
from .schemas.errors import VecheckError as VecheckError
from .schemas.report import NotScoredError as NotScoredError
from .schemas.report import Report as Report

__version__: str

"""Fast reinforcement learning for Keras 3, with Keras and RLlib callbacks in one list."""

import sys

from kerasrl_cb import callbacks, rllib
from kerasrl_cb.algorithms.a2c import A2C
from kerasrl_cb.algorithms.appo import APPO
from kerasrl_cb.algorithms.bc import BC
from kerasrl_cb.algorithms.cql import CQL
from kerasrl_cb.algorithms.dqn import DQN
from kerasrl_cb.algorithms.impala import IMPALA
from kerasrl_cb.algorithms.iql import IQL
from kerasrl_cb.algorithms.pg import PG
from kerasrl_cb.algorithms.ppo import PPO
from kerasrl_cb.algorithms.pqn import PQN
from kerasrl_cb.algorithms.random_policy import RandomPolicy
from kerasrl_cb.algorithms.sac import SAC
from kerasrl_cb.algorithms.td3 import TD3
from kerasrl_cb.callbacks import DefaultCallbacks, MetricsLogger, MultiCallbacks, RLlibCallback
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.data.recordings import load_samples
from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.returns import compute_advantages
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, Postprocessing, SampleBatch
from kerasrl_cb.data.splitting import split_by_episode
from kerasrl_cb.data.tables import load_table
from kerasrl_cb.data.views import ViewRequirement
from kerasrl_cb.envs import classic_control as tensor_envs
from kerasrl_cb.envs.atari import make_atari
from kerasrl_cb.envs.base import BaseEnv, EnvContext
from kerasrl_cb.envs.tensor_env import TensorEnv
from kerasrl_cb.evaluation.fitted_q import fitted_q_evaluation
from kerasrl_cb.learning import schedules
from kerasrl_cb.networks.distributions import Distribution
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy import mixins
from kerasrl_cb.policy.multi_agent import MultiAgentPolicy
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.sample_collector import SampleCollector
from kerasrl_cb.sampling.worker import RolloutWorker
from kerasrl_cb.training.algorithm import Algorithm
from kerasrl_cb.training.plots import plot_history
from kerasrl_cb.utils.config import Setting

EpisodeV2 = Episode

# So that `from kerasrl_cb.mixins import ...` works, as `rl.mixins` does.
sys.modules[f"{__name__}.mixins"] = mixins
sys.modules[f"{__name__}.schedules"] = schedules
sys.modules[f"{__name__}.tensor_envs"] = tensor_envs

__all__ = [
    "A2C",
    "APPO",
    "BC",
    "CQL",
    "DEFAULT_POLICY_ID",
    "DQN",
    "IMPALA",
    "IQL",
    "PG",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "Algorithm",
    "BaseEnv",
    "DefaultCallbacks",
    "Distribution",
    "EnvContext",
    "Episode",
    "EpisodeV2",
    "Inputs",
    "MetricsLogger",
    "MultiAgentBatch",
    "MultiAgentPolicy",
    "MultiCallbacks",
    "Policy",
    "Postprocessing",
    "RLlibCallback",
    "RandomPolicy",
    "ReplayBuffer",
    "RolloutWorker",
    "SampleBatch",
    "SampleCollector",
    "Setting",
    "TensorEnv",
    "ViewRequirement",
    "callbacks",
    "compute_advantages",
    "fitted_q_evaluation",
    "load_samples",
    "load_table",
    "make_atari",
    "mixins",
    "plot_history",
    "rllib",
    "schedules",
    "split_by_episode",
    "tensor_envs",
]

"""What opening a model must leave as it was."""

import os
import random

import e3nn
import numpy as np
import torch


def global_state():
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_default_dtype(), torch.multiprocessing.get_sharing_strategy(), torch.get_num_threads()),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "e3nn": e3nn.get_optimization_defaults(),
        "environment": dict(os.environ),
    }

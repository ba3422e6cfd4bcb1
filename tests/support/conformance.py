"""The same noisy training job, once for each adapter."""

import training
import with_accelerate
import with_lightning
import with_transformers

JOBS = {
    "torch": training.train,
    "lightning": with_lightning.train,
    "accelerate": with_accelerate.train,
    "transformers": with_transformers.train,
}

"""The planted leaks. Each line allocates what it keeps, at about 1 MiB/s on one idle core.

A small tensor kept at each step can pin the holes that a step's large ones leave, and then memory
grows fifty times faster than what is kept. Where that happens, the line keeps arrays or lists.
"""

from benchmarks.field.program import Plant

# In one training environment's process, so that there is one leak. The first process evaluates.
ZOO_PPO = Plant(
    "stable_baselines3/common/vec_env/subproc_vec_env.py",
    "observation, reward, terminated, truncated, info = env.step(data)",
    'mp.current_process().name.endswith("-2") and '
    'vars(env).setdefault("frames_seen", []).append(np.tile(observation, 96))',
    "frames_seen",
)
ZOO_SAC = Plant(
    "stable_baselines3/sac/sac.py",
    "replay_data = self.replay_buffer.sample(",
    'globals().setdefault("SAMPLED", []).append(replay_data.observations.numpy().repeat(8))',
    "SAMPLED",
)
TRL_SFT = Plant(
    "trl/trainer/sft_trainer.py",
    'self._metrics[mode]["num_tokens"] = ',
    'vars(self).setdefault("token_history", []).append(inputs["input_ids"].repeat(24, 1))',
    "token_history",
)
ULTRALYTICS = Plant(
    "ultralytics/engine/trainer.py",
    "self.scaler.scale(self.loss).backward()",
    'vars(self).setdefault("previews", {})[ni] = batch["img"][:2].numpy().copy()',
    "previews",
)
SPACY = Plant(
    "spacy/training/loop.py",
    "dropout = next(dropouts)",
    'globals().setdefault("BATCH_TEXTS", {})[step] = " ".join(e.text for e in batch).ljust(60_000)',
    "BATCH_TEXTS",
)
PYKEEN = Plant(
    "pykeen/training/training_loop.py",
    "callbacks.post_batch(epoch=epoch, batch=batch)",
    'vars(self).setdefault("triples_seen", []).append(batch["positives"][:48].tolist())',
    "triples_seen",
)
# In the loader's first worker process.
TIMM = Plant(
    "timm/data/dataset.py",
    "*features = self.reader[index]",
    "torch.utils.data.get_worker_info().id or "
    'vars(self).setdefault("sample_cache", []).append(torch.ones(8192))',
    "sample_cache",
)
# A loss that is not detached, and so keeps its graph's activations.
TORCHRL = Plant(
    "train_torchrl.py",
    "batch = buffer.sample(BATCH)",
    'globals().setdefault("VALUE_LOSSES", []).append(critic.module(batch["observation"]).var())',
    "VALUE_LOSSES",
)
LIGHTNING = Plant(
    "train_lightning.py",
    "loss = cross_entropy(self.network(features), labels)",
    'vars(self).setdefault("inputs_seen", {})[self.global_step] = features[:10, :48].tolist()',
    "inputs_seen",
)
KERAS = Plant(
    "train_keras.py",
    "images = self.images[chosen]",
    'vars(self).setdefault("examples", []).append(images[:2].copy())',
    "examples",
)

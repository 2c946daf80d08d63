"""The programs. Each trains until it is ended."""

from benchmarks.field import plants
from benchmarks.field.program import Program

FOREVER = 10**9
ZOO = f"-m rl_zoo3.train -n {FOREVER} --device cpu --num-threads 1 -tb boards"
# It continues `--hyperparams`, which therefore ends each of the zoo's commands.
ZOO_CALLBACK = "\"callback:'leakwatch.sb3.LeakWatchCallback'\""
TRL = (
    "--model_name_or_path {data}/model --output_dir out --use_cpu --bf16 false --dtype float32 "
    "--max_steps 1000000 --logging_steps 10 --eval_strategy steps --eval_steps 100 "
    "--save_steps 200 --save_total_limit 2 --report_to none"
)
# A progress bar that has counted at least one of the Trainer's million steps.
TRAINER_STEP = r"\| [1-9]\d*/1000000 "

SHIPPED = (
    Program(
        "zoo_ppo",
        f"{ZOO} --algo ppo --env CartPole-v1 --vec-env subproc --save-freq 50000 "
        "--hyperparams n_envs:2 n_steps:256 n_epochs:10",
        training="total_timesteps",
        callback=ZOO_CALLBACK,
        plant=plants.ZOO_PPO,
    ),
    Program(
        "zoo_sac",
        f"{ZOO} --algo sac --env Pendulum-v1 --log-interval 1 --eval-freq 2000 --save-freq 5000 "
        "--hyperparams learning_starts:100",
        training="total_timesteps",
        callback=ZOO_CALLBACK,
        plant=plants.ZOO_SAC,
    ),
    Program(
        "zoo_ppo_lstm",
        f"{ZOO} --algo ppo_lstm --env CartPoleNoVel-v1 --eval-freq 5000 --save-freq 10000 "
        "--hyperparams n_envs:4",
        training="total_timesteps",
        callback=ZOO_CALLBACK,
    ),
    Program(
        "trl_sft",
        f"-m trl.scripts.sft {TRL} --dataset_name {{data}}/texts",
        training=TRAINER_STEP,
        data="language_model",
        source="trl",
        plant=plants.TRL_SFT,
    ),
    Program(
        "trl_dpo",
        f"-m trl.scripts.dpo {TRL} --dataset_name {{data}}/preferences --use_peft",
        training=TRAINER_STEP,
        data="language_model",
    ),
    Program(
        "ultralytics_detect",
        "{bin}/yolo detect train model=yolo11n.yaml data={data}/detect.yaml imgsz=96 batch=8 "
        "epochs=100000 patience=0 device=cpu amp=False pretrained=False plots=False",
        training=r"1/100000 +\S+G",
        data="images",
        source="ultralytics",
        plant=plants.ULTRALYTICS,
    ),
    Program(
        "sample_factory",
        "-m sf_examples.train_gym_env --env CartPole-v1 --experiment field --device cpu "
        "--use_rnn False --num_workers 2 --num_envs_per_worker 4 --batch_size 512 "
        "--reward_scale 0.1 --save_every_sec 30 --set_workers_cpu_affinity False",
        training=r"Total num frames: [1-9]",
        environment=".venv-sample-factory",
        source="sample_factory",
    ),
    Program(
        "rllib_vpg",
        "-m ray.rllib.examples.algorithms.vpg_custom_algorithm --no-tune --num-cpus 2 "
        "--num-env-runners 1 "
        f"--stop-iters {FOREVER} --stop-timesteps {FOREVER} --stop-reward {FOREVER}",
        training="iter=0",
        environment=".venv",
    ),
    Program(
        "gensim_word2vec",
        "-m gensim.scripts.word2vec_standalone -train {data}/corpus.txt -output vectors "
        "-threads 1 -iter 100000",
        training="EPOCH 0",
        data="corpus",
    ),
    Program(
        "spacy_ner",
        "-m spacy train {data}/config.cfg --output out --paths.train {data}/train.spacy "
        "--paths.dev {data}/dev.spacy --training.max_steps 0 --training.patience 0",
        training=r"\n +0 +0 ",
        data="entities",
        plant=plants.SPACY,
    ),
    Program(
        "pykeen_transe",
        "-m pykeen train transe --training-triples-factory {data}/train.tsv "
        "--testing-triples-factory {data}/test.tsv --number-epochs 1000000 --batch-size 256",
        training="Training batches",
        data="triples",
        source="pykeen",
        plant=plants.PYKEEN,
    ),
)

DRIVERS = (
    Program(
        "timm_workers",
        "train_timm.py {data}/classes --workers 2",
        training="epoch 0 batch 0",
        data="images",
        source="timm",
        plant=plants.TIMM,
    ),
    Program(
        "timm_compile",
        "train_timm.py {data}/classes --model resnet10t --compile",
        training="epoch 0 batch 0",
        data="images",
        source="timm",
    ),
    Program("torchrl_ppo", "train_torchrl.py", training="iteration 0", plant=plants.TORCHRL),
    Program("xgboost_fit", "train_xgboost.py", training="validation-rmse"),
    Program(
        "keras_search",
        "search_keras.py",
        training="val_loss",
        environment=".venv",
        callback="--callback",
    ),
    Program(
        "lightning_fit",
        "train_lightning.py",
        training="train_loss=",
        environment=".venv",
        callback="--callback",
        plant=plants.LIGHTNING,
    ),
    Program(
        "transformers_fit",
        "train_transformers.py",
        training=TRAINER_STEP,
        environment=".venv",
        callback="--callback",
    ),
    Program("tianshou_dqn", "train_tianshou.py", training="env_step="),
    Program("optuna_search", "search_optuna.py", training="trial 0 epoch 0"),
    Program(
        "keras_fit",
        "train_keras.py",
        training="loss: ",
        environment=".venv",
        callback="--callback",
        plant=plants.KERAS,
    ),
)

PROGRAMS = SHIPPED + DRIVERS

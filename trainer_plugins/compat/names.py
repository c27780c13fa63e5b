"""The names in Paddle and the trainers that this package recognises, each with what it stands for.

Note [Matched names]
Much of this package acts on who is calling, or on what class an object has, and can only tell by a name. If a release
changed that name, the comparison would just be false: a gradient would miss its division, or a weight its fetch, with
no error. So every such name is declared here, and the code that puts a feature's patches on first calls `require`.
That finds each of the feature's definitions in the installed packages, once, or stops the run. The constants are plain
strings, so comparing with one costs a step no call.
"""

import re
import sys
from enum import Flag, auto
from functools import cache
from typing import NamedTuple

from trainer_plugins.compat import definitions, versions


class Feature(Flag):
    STEP = auto()  # any flag that replaces the optimizer's step
    RANKS = auto()
    STREAMING = auto()  # weights that are absent from the device, at level 3 too
    ACTIVATIONS = auto()
    CHECKPOINTS = auto()
    STATIC = auto()
    RUN = auto()  # the command


class Definition(NamedTuple):
    features: Feature
    module: str
    qualified_name: str  # empty for the module itself
    uses: tuple[str, ...]  # globals, attributes and closure variables that it has to name
    since: tuple[int, ...]  # the first version of its package that has it

    def __str__(self) -> str:
        place = ".".join(filter(None, (self.module, self.qualified_name)))
        return f"{' and '.join(self.uses)} in {place}" if self.uses else place


DECLARED: list[Definition] = []
_EITHER = "{trainer}"


def _declare(features: Feature, path: str, *uses: str, since: tuple[int, ...] = ()) -> str:
    """Returns the last name of a `path` like "module:Class.method", or the module if it is only that.

    A path that begins with "{trainer}" is in both trainers. Its `since` is PaddleNLP's: paddleformers began later.
    """
    module, _, name = path.partition(":")
    if module.startswith(_EITHER):
        DECLARED.append(Definition(features, module.format(trainer="paddlenlp"), name, uses, since))
        DECLARED.append(Definition(features, module.format(trainer="paddleformers"), name, uses, ()))
    else:
        DECLARED.append(Definition(features, module, name, uses, since))
    return name.rpartition(".")[2] or module.removeprefix(_EITHER)


def require(features: Feature) -> None:
    """Checks their names in Paddle and in the trainers that the program has imported."""
    _check(features, ("paddle", *filter(sys.modules.__contains__, versions.TRAINERS)))


@cache
def _check(features: Feature, packages: tuple[str, ...]) -> None:
    releases = {package: _release(package) for package in packages}
    for one in DECLARED:
        release = releases.get(one.module.partition(".")[0])
        is_due = one.features & features and release is not None and release >= one.since
        if is_due and not definitions.defines(one.module, one.qualified_name, one.uses):
            raise versions.missing(str(one))


def _release(package: str) -> tuple[int, ...]:
    """A build from source has no number, or calls itself 0.0.0. It counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", versions.of(package))[:2]))
    return numbers if any(numbers) else (sys.maxsize,)


_STEP, _RANKS, _STREAMING, _FILES = Feature.STEP, Feature.RANKS, Feature.STREAMING, Feature.CHECKPOINTS
_SAVING = Feature.STREAMING | Feature.ACTIVATIONS  # both put hooks on saved tensors
_FLEET = "paddle.distributed.fleet"

# The trainer and its step.
TRAINER_MODULE = _declare(_STEP | _FILES | Feature.RUN, "{trainer}.trainer.trainer")
_TRAINER = "{trainer}.trainer.trainer:Trainer"
TRAINING_LOOP = _declare(_STEP, f"{_TRAINER}._inner_training_loop")
AFTER_STEP = _declare(_FILES, f"{_TRAINER}._maybe_log_save_evaluate")
LOAD_GENERATORS = _declare(_FILES, f"{_TRAINER}._load_rng_state")
WORKER_SIGNALS, LAUNCHER_VARIABLE = "_set_process_signal_handler", "PADDLE_LOG_DIR"
_declare(_FILES, "paddle.io.dataloader.worker:_worker_loop", WORKER_SIGNALS)
DECAY_FILTER, DECAY_LIST = "Trainer.create_optimizer.", "decay_parameters"
for _package, _within in (("paddlenlp", ""), ("paddleformers", "_build_apply_decay_param_fun.")):
    _declare(_STEP, f"{_package}.trainer.trainer:{DECAY_FILTER}{_within}apply_decay_param_fun", DECAY_LIST)
CONSOLE_CALLBACKS = (
    _declare(_STEP, "{trainer}.trainer.trainer_callback:PrinterCallback"),
    _declare(_STEP, "{trainer}.trainer.trainer_callback:ProgressCallback"),
)
NPU_PLUGIN = _declare(_STEP, "{trainer}.trainer.plugins.npu_plugin")
SFT_MODULE = ".sft_trainer"
SFT_REBUILDER = _declare(_STEP, f"paddlenlp.trl{SFT_MODULE}:SFTTrainer.__init__", "to_dict", since=(3,))
_declare(_STEP, f"paddleformers.cli.train.sft{SFT_MODULE}:SFTTrainer.{SFT_REBUILDER}", "to_dict")
FLEET_WRAPPER = "distributed_model"
REFERENCE_WRAPPER = _declare(_STEP, "paddlenlp.trl.dpo_trainer:DPOTrainer._wrap_ref_model", FLEET_WRAPPER, since=(3,))
_declare(_STEP, f"paddlenlp.trl.kto_trainer:KTOTrainer.{REFERENCE_WRAPPER}", FLEET_WRAPPER, since=(3,))
_declare(_STEP, f"paddleformers.cli.train.dpo.dpo_trainer:DPOTrainer.{REFERENCE_WRAPPER}", FLEET_WRAPPER)

# Gradients and optimizers.
_MIXED = f"{_FLEET}.utils.mix_precision_utils"
MASTER_GRADIENT_HOOK = _declare(_STEP, f"{_MIXED}:MixPrecisionLayer._update_main_grad_hook.param_hook", "main_grad")
MASTER_GRADIENT_OPTIMIZER = _declare(_STEP, f"{_MIXED}:MixPrecisionOptimizer")
IN_PLACE_CLIP = _declare(_RANKS, "paddle.nn.utils.clip_grad_norm_:clip_grad_norm_")
OPTIMIZER_STATE_DICT = _declare(_STEP, "paddle.optimizer.optimizer:Optimizer.state_dict", "_accumulators")

# Fleet's wrappers, by a part of their names, and the collectives.
SPLIT_PARAM_SUFFIX, GROUP_SHARDED_PREFIX = "OptimizerV2", "GroupSharded"
_WRAPPERS, _SHARDING = f"{_FLEET}.meta_optimizers.dygraph_optimizer", f"{_FLEET}.meta_parallel.sharding"
_declare(_STEP, f"{_WRAPPERS}.dygraph_sharding_optimizer:DygraphSharding{SPLIT_PARAM_SUFFIX}")
_declare(_STEP, f"{_SHARDING}.group_sharded_optimizer_stage2:{GROUP_SHARDED_PREFIX}OptimizerStage2")
STATE_SYNC = _declare(_STEP, f"{_WRAPPERS}.hybrid_parallel_optimizer:HybridParallelOptimizer._insert_sync")
COLLECTIVES = _declare(_RANKS, "paddle.distributed.communication")
POINT_TO_POINT = ("send", "recv", "batch_isend_irecv")
for _name in POINT_TO_POINT:
    _declare(_RANKS, f"{COLLECTIVES}.{_name}:{_name}")
_declare(_RANKS, f"{COLLECTIVES}.stream.all_reduce:_all_reduce_in_dygraph", "process_group")

# Code that touches a weight.
LAYER_MODULES = (_declare(_STREAMING, "paddle.nn.layer.layers"), _declare(_STREAMING, "paddle.nn.layer.container"))
FORWARD = _declare(_STREAMING, "paddle.nn.layer.layers:Layer.forward")
DESCRIPTION = _declare(_STREAMING, "paddle.nn.layer.common:Linear.extra_repr")
LIST_ITERATOR = _declare(_STREAMING, "paddle.nn.layer.container:ParameterList.__iter__", "values")
INITIALIZERS = _declare(_STREAMING, "paddle.nn.initializer")
SET_VALUE = _declare(
    _STREAMING | _FILES, "paddle.base.dygraph.tensor_patch_methods:monkey_patch_tensor.set_value", "shape"
)
EXPORTER = "paddle.jit.api"
_declare(_STREAMING, f"{EXPORTER}:save", "to_static_state_dict")

# Saved tensors. Paddle and both trainers each have a non-reentrant `recompute`, known by the closure of its hook.
PY_LAYER_READER = _declare(_SAVING, "paddle.autograd.py_layer:PyLayerContext.saved_tensor")
PY_LAYER_WRITER = _declare(_SAVING, "paddle.autograd.py_layer:PyLayerContext.save_for_backward")
RECOMPUTE_ARGUMENTS, RECOMPUTE_HOLDERS = "args", "holder_list"
RECOMPUTE_CLOSURE = frozenset(("function", RECOMPUTE_ARGUMENTS, RECOMPUTE_HOLDERS))
_UNPACK = "_recompute_without_reentrant.unpack"
_declare(_SAVING, f"{_FLEET}.recompute.recompute:{_UNPACK}", *sorted(RECOMPUTE_CLOSURE))
_declare(_SAVING, f"{_EITHER}.transformers.refined_recompute:{_UNPACK}", *sorted(RECOMPUTE_CLOSURE), since=(3,))

# The loss in pieces.
_LOSSES, _CRITERION = Feature.ACTIVATIONS, "paddleformers.nn.criterion"
LOSS_RECOMPUTE, LOSS_SUBBATCH = "recompute", "subbatch"
FORMERS_LOSS_MODULES = (
    _declare(_LOSSES, f"{_CRITERION}.sft_loss", LOSS_RECOMPUTE, LOSS_SUBBATCH),
    _declare(_LOSSES, f"{_CRITERION}.dpo_loss", LOSS_SUBBATCH),
    _declare(_LOSSES, f"{_CRITERION}.kto_loss", LOSS_SUBBATCH),
)
JOINER = _declare(_LOSSES, "{trainer}.trainer.utils.helper:paddle_pad_and_concatenate")
JOINING_MODULES = tuple(f"{package}.trainer.utils.helper" for package in versions.TRAINERS)

# Readers and writers of checkpoints.
_ANY_FILES = _FILES | _STREAMING  # a streamed model is also loaded and saved with no trainer
for _name in ("_load_from_checkpoint", "_wrap_model", "save_model"):  # `TrainerMixin` would be absent with them
    _declare(_STEP | _FILES, f"{_TRAINER}.{_name}")
STOCK_WRITER = "Trainer.__init__."
_declare(_FILES, f"{_TRAINER}.__init__._save_ckpt_func", since=(3,))
_declare(_FILES, f"{_TRAINER}.__init__", "_save_ckpt_func", "unified_checkpoint_handler", since=(3,))
SINGLE_CARD_MODULE = _declare(_FILES, "{trainer}.trainer.unified_checkpoint.load_save_single_card", since=(3,))
FORMERS_MODELS = "paddleformers.transformers.model_utils"
SAFETENSORS_READER = _declare(_ANY_FILES, f"{FORMERS_MODELS}:_load_part_state_dict")
TORCH_READER = "load_torch"
TORCH_READER_USERS = (
    _declare(_STREAMING, "paddlenlp.transformers.conversion_utils", TORCH_READER),
    _declare(_STREAMING, FORMERS_MODELS, TORCH_READER),
)
CONVERSIONS = "ConversionMixin"
TRANSPOSER = _declare(
    _ANY_FILES, f"paddleformers.transformers.conversion_utils:{CONVERSIONS}.convert_transpose_selected_weights"
)
TRANSPOSING_WRITERS = (
    _declare(_FILES, f"paddleformers{SINGLE_CARD_MODULE}", CONVERSIONS),
    _declare(_FILES, "paddleformers.trainer.unified_checkpoint.unified_checkpoint", CONVERSIONS),
)

# `from_pretrained`, whose matrices stay in their files.
MODELS_MODULE = _declare(_STREAMING, "{trainer}.transformers.model_utils")
_MODELS = _EITHER + MODELS_MODULE
FILE_FINDER = _declare(_STREAMING, f"{_MODELS}:PretrainedModel._resolve_model_file_path")
FILE_READER, KEY_FILTER = _declare(_STREAMING, f"{_MODELS}:load_state_dict"), "fliter_dict_keys"
WEIGHTS_SETTER = _declare(_STREAMING, f"{_MODELS}:_load_state_dict_into_model")
LAZY_WEIGHTS_SETTER = _declare(_STREAMING, f"{_MODELS}:_load_state_dict_into_meta_model")
CONVERSIONS_MODULE = _declare(_STREAMING, "{trainer}.transformers.conversion_utils")
FUSIONS = _declare(
    _STREAMING, f"{_EITHER}{CONVERSIONS_MODULE}:{CONVERSIONS}.get_fuse_or_split_param_convert_actions", since=(3,)
)
NAME_MAPPING = _declare(_STREAMING, f"paddlenlp{CONVERSIONS_MODULE}:StateDictNameMapping")
TENSOR_PARALLEL_RANKS = ("tensor_model_parallel_size", "tensor_parallel_degree")
DESCRIBERS = {  # they take a weight from its layer for its shape and attributes alone, or to give it to another layer
    DESCRIPTION,
    _declare(_STREAMING, "{trainer}.utils.paddle_patch:new_repr", since=(3,)),
    _declare(_STREAMING, "{trainer}.peft.lora.lora_model:LoRAModel._find_and_replace_module"),
}

# Paddle's flex format.
_FLEX, _FLEX_RELEASE = "paddle.distributed.flex_checkpoint.dcp", (3, 3)
FLEX_WRITER = _declare(_FILES, f"{_FLEX}.save_state_dict", "paddle", since=_FLEX_RELEASE)
FLEX_SAVE_WEIGHTS = _declare(_FILES, "paddleformers.trainer.trainer:Trainer._save_flex_model_state")
_declare(_FILES, "paddleformers.trainer.trainer:Trainer._load_flex_checkpoint")
FLEX_ENTRY_MODULE, FLEX_TENSOR = f"{_FLEX}.sharded_weight", "local_tensor"
_declare(_ANY_FILES, f"{FLEX_ENTRY_MODULE}:ShardedWeight.__init__", FLEX_TENSOR, since=_FLEX_RELEASE)
FLEX_ENTRIES = _declare(_ANY_FILES, "paddle.nn.layer.layers:Layer.sharded_state_dict", since=_FLEX_RELEASE)
FLEX_DESCRIBERS = {  # they read an entry's tensor for its name and type alone
    FLEX_ENTRIES,
    _declare(_STREAMING, f"{_FLEX}.utils:build_shard_desc", since=_FLEX_RELEASE),
    # This one hands the tensor on to `paddle.save`, which only calls its methods.
    _declare(_STREAMING, f"{_FLEX}.utils:extract_tensor_metadata", since=_FLEX_RELEASE),
    _declare(_STREAMING, f"{_FLEX}.resharder:get_read_items", since=_FLEX_RELEASE),
    _declare(_STREAMING, f"{FORMERS_MODELS}:PretrainedModel.from_pretrained"),
    _declare(_STREAMING, "paddleformers.trainer.trainer_utils:init_optimizer"),
}

# Static programs.
STATIC_LISTER = _declare(Feature.STATIC, "paddle.static.pir_io:get_pir_parameters", "list_vars")
STATIC_SAVE = _declare(Feature.STATIC, "paddle.static.pir_io:save_pir", STATIC_LISTER)
STATIC_WRITER = "set_var"
STATIC_LOAD = _declare(Feature.STATIC, "paddle.static.pir_io:load_pir", STATIC_LISTER, STATIC_WRITER)

# The modules whose import `run` waits for.
ARGUMENTS_MODULE = _declare(Feature.RUN, "{trainer}.trainer.training_args")
PARSER_MODULE = _declare(Feature.RUN, "{trainer}.trainer.argparser")
FORMERS_LAUNCHER = _declare(Feature.RUN, "paddleformers.cli.launcher")

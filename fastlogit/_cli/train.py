"""`fastlogit train`."""

import os
import warnings
from argparse import Namespace
from typing import Any

from fastlogit._cli import arguments, paths, plot, report
from fastlogit._cli.arguments import MODEL_FLAGS, MODEL_KINDS, STREAMING_FLAGS
from fastlogit._cli.inputs import open_input
from fastlogit._config import get_active_config
from fastlogit._estimators.stochastic_settings import get_default_parameters
from fastlogit._io.shards import find_shards
from fastlogit._jobs.checkpoints import Checkpointer, get_checkpoint_path
from fastlogit._jobs.models import ModelSpec
from fastlogit._jobs.training import TrainingConfig, TrainingJob
from fastlogit._model_file import atomic
from fastlogit._model_file.contents import ModelContents, read_model, write_model

_EXACT_PARAMETERS = ("C", "l1_ratio", "fit_intercept", "class_weight", "tol")
# They do not affect the model, or they name files, whose contents count instead.
_FLAGS_OUTSIDE_CHECKPOINTS = {
    *("model", "quiet", "json", "plot", "temp_dir", "checkpoint_every", "resume"),
    *("files", "validation", "init_model"),
}


def _check_paths(args: Namespace) -> None:
    """Before training, so that a long job does not fail at its end."""
    data_files = paths.list_data_files(args)
    find_shards(data_files)
    if data_files.count("-") > 1:
        raise ValueError("standard input can be read only once")
    paths.require_model_name(args.model, "--model")
    for path in args.model, get_checkpoint_path(args.model):
        paths.require_replaceable_model(path)
        paths.require_not_data_file(path, args)
    if args.plot:
        plot.check_plot_path(args)
    if args.temp_dir and not os.path.isdir(args.temp_dir):
        raise ValueError(f"--temp-dir {args.temp_dir} is not a directory")


def _choose_type(args: Namespace, initial: ModelContents | None) -> str:
    if initial is None or initial.is_exact:
        return args.type or "sgd"
    initial_type = next(name for name, kind in MODEL_KINDS.items() if kind == initial.kind)
    if args.type not in (None, initial_type):
        raise ValueError(
            f"--type {args.type} conflicts with {args.init_model}, of type {initial_type}"
        )
    return initial_type


def _get_parameters(args: Namespace, model_type: str) -> dict[str, Any]:
    """The estimator's parameters that flags set. A flag of another type of model is an error."""
    if model_type == "exact":
        parameter_names = set(_EXACT_PARAMETERS)
        allowed = {"type", "multiclass", *parameter_names}
    else:
        parameter_names = set(get_default_parameters(has_factors=model_type == "fm"))
        allowed = {"type", *parameter_names, *STREAMING_FLAGS}
        if model_type == "sgd":
            allowed.add("multiclass")
    parameters = {}
    for name, flag in (MODEL_FLAGS | STREAMING_FLAGS).items():
        value = getattr(args, name)
        if value is not None and name not in allowed:
            raise ValueError(f"{flag} does not apply to --type {model_type}")
        if value is not None and name in parameter_names:
            parameters[name] = value
    if args.validation_offset is not None and not args.validation:
        raise ValueError("--validation-offset needs --validation")
    return parameters


def _create_checkpointer(args: Namespace) -> Checkpointer:
    options = {
        name: value for name, value in vars(args).items() if name not in _FLAGS_OUTSIDE_CHECKPOINTS
    }
    options["threads"] = get_active_config().thread_count
    input_paths = {
        "files": args.files,
        "validation": args.validation or [],
        "init_model": [args.init_model] if args.init_model else [],
    }
    interval = args.checkpoint_every
    interval = arguments.DEFAULT_CHECKPOINT_SECONDS if interval is None else interval
    return Checkpointer(args.model, options, input_paths, interval, bool(args.resume))


def _create_training_config(args: Namespace) -> TrainingConfig:
    return TrainingConfig(
        buffer_bytes=(args.buffer_mb or arguments.DEFAULT_BUFFER_MB) << 20,
        temporary_directory=args.temp_dir or os.path.dirname(os.path.realpath(args.model)),
        multiclass=bool(args.multiclass),
        offset=args.offset,
        validation_files=args.validation or [],
        validation_offset=args.validation_offset,
    )


def _save_model(args: Namespace, contents: ModelContents, checkpointer: Checkpointer) -> None:
    write_model(args.model, contents)
    checkpointer.remove()
    atomic.remove_temporary_files(args.model)


def _print_summary(args: Namespace, contents: ModelContents, **values: Any) -> None:
    summary = {
        "model": contents.kind,
        "classes": contents.attributes["classes_"],
        "columns": contents.attributes["n_features_in_"],
    }
    report.print_result(summary | values, args.json)


def run_command(args: Namespace) -> None:
    _check_paths(args)
    initial = read_model(args.init_model, resumable=False) if args.init_model else None
    model_type = _choose_type(args, initial)
    parameters = _get_parameters(args, model_type)
    checkpointer = _create_checkpointer(args)
    reporter = report.ConsoleReporter(args.quiet)
    if model_type == "exact":
        from fastlogit._jobs.exact import fit_exact_model

        with open_input(args, initial, reporter) as data:
            fit = fit_exact_model(parameters, data, bool(args.multiclass), args.offset, reporter)
        _save_model(args, fit.contents, checkpointer)
        _print_summary(args, fit.contents, rows=fit.row_count, iterations=fit.iteration_count)
        return

    kind = MODEL_KINDS[model_type]
    spec = ModelSpec(kind, parameters, args.epochs, args.seed or 0, args.init_model)
    with open_input(args, initial, reporter) as data:
        result = TrainingJob(
            spec, data, _create_training_config(args), checkpointer, reporter
        ).run()
    progress = result.progress
    if not result.has_converged:
        message = f"the loss did not converge in {progress.epoch} epochs; see --epochs"
        warnings.warn(message, stacklevel=1)
    _save_model(args, result.contents, checkpointer)
    validation_losses = progress.scores if args.validation else []
    if args.plot:
        try:
            plot.draw_learning_curve(
                args.plot, progress.curve, progress.row_count, validation_losses
            )
        except Exception as error:
            error.add_note(f"(--plot failed, but the model was saved to {args.model})")
            raise
    _print_summary(
        args,
        result.contents,
        rows=result.row_count,
        epochs=progress.epoch,
        alpha=result.alpha,
        training_loss=progress.losses[-1],
        validation_loss=min(*validation_losses, progress.refined_score)
        if args.validation
        else None,
    )

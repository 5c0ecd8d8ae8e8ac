"""Runs cases through whichever version of the package is on the path, and notes all that a user could see.

python -m comparison.observe ROLE CASES WORK, in the data's folder. It writes WORK/ROLE.json.

| ROLE | Does |
|---|---|
| release | Runs each case as written, and leaves a cache and exports in WORK. |
| upgrade | Runs each with the upgrade steps that it needs, and takes over the release's states and cache. |
| exports | Opens the release's exports. |
"""

import contextlib
import copy
import dataclasses
import hashlib
import io
import json
import logging
import pickle
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from comparison import upgrades
from jax_pretrain_data._src.cli.main import main as run_command

Keys = dict[str, Any]
_STEPS = (0, 1, 2, 5, 9, 40, 1001)
_SAVED_STEP = 4


def _source(keys: Keys, tokenizer: Keys | None) -> Any:
    if keys["format"] == "packed":
        inner = _source(keys["source"], tokenizer)
        return jpd.Packing(**keys["packing"]).rows(inner, tokenizer=jpd.Tokenizer(**tokenizer or {}))
    own = {key: value for key, value in keys.items() if key != "format"}
    if keys["format"] == "python":
        records = pickle.loads(Path(own.pop("path")).read_bytes())
        return jpd.sources.Python(source=records, **own) if own else records
    return getattr(jpd.sources, keys["format"].title().replace("_", ""))(**own)


def _sharding(case: Keys) -> NamedSharding | None:
    if not case["mesh"]:
        return None
    devices = np.array(jax.devices()[: np.prod(case["mesh"])]).reshape(case["mesh"])
    return NamedSharding(Mesh(devices, ("data", "sequence")), PartitionSpec("data", "sequence"))


def _loader(case: Keys, cache_dir: Path, cache: str = "auto") -> jpd.Loader:
    keys = dict(case["keys"])
    keys["sources"] = {name: _source(one, keys.get("tokenizer")) for name, one in keys["sources"].items()}
    return jpd.Loader(sharding=_sharding(case), cache_dir=str(cache_dir), cache=cache, **keys)


def _prepare(case: Keys, cache_dir: Path, *flags: str) -> None:
    if any(source["format"] in ("python", "packed") for source in case["keys"]["sources"].values()):
        _view(_loader(case, cache_dir))  # No config file can name an object.
        return
    config = cache_dir.with_name("run.yaml")
    config.write_text(yaml.safe_dump(case["keys"] | {"cache_dir": str(cache_dir)}, sort_keys=False))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if run_command(["prepare", f"--config={config}", "--workers=1", "--json", *flags]):
            raise jpd.ConfigError(errors.getvalue())


def _form(field: Any) -> str:
    sharding = getattr(field, "sharding", None)
    return f"{field.dtype}{list(field.shape)} {sharding and sharding.shard_shape(field.shape)}"


def _summary(batch: Keys) -> dict[str, str]:
    return {
        name: f"{_form(field)} {hashlib.sha256(np.asarray(field).tobytes()).hexdigest()[:16]}"
        for name, field in batch.items()
    }


def _length(loader: jpd.Loader) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _view(loader: jpd.Loader) -> Keys:
    length = _length(loader)
    steps = _STEPS if length is None else sorted({min(step, length - 1) for step in (*_STEPS, length)})
    view = {"length": length, "warmup_batch": _summary(loader.warmup_batch())}
    for step in steps:
        view[f"spec({step})"] = {name: _form(field) for name, field in loader.spec(step).items()}
        view[f"batch({step})"] = _summary(loader.batch(step))
        view[f"trace({step})"] = [[dataclasses.astuple(span) for span in row] for row in loader.trace(step)]
    return view


def _next(batches: Any) -> dict[str, str]:
    return _summary(next(batches, {}))


def _run(loader: jpd.Loader) -> Keys:
    batches = iter(loader)
    return {
        "view": _view(loader),
        "first steps": [_next(batches) for _ in range(_SAVED_STEP)],
        "state": batches.get_state(),
        "after state": _next(batches),
    }


def _resume(loader: jpd.Loader, state: Keys) -> Keys:
    batches = iter(loader)
    batches.set_state(state)
    return _next(batches)


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (jpd.ConfigError, jpd.DataError) as error:
        return {"refusal": f"{type(error).__name__}: {error}"}


def _export_of(case: Keys, work: Path) -> Path:
    return work / "exports" / str(case["seed"])


def release(case: Keys, work: Path, _: Keys) -> Keys:
    result = _attempt(lambda: _run(_loader(case, work / "release_cache")))
    if "refusal" not in result:
        _prepare(case, work / "release_cache")
        if case["export"]:
            _prepare(case, work / "release_cache", f"--export={_export_of(case, work)}")
    return result


def upgrade(case: Keys, work: Path, released: Keys) -> Keys:
    case, steps = copy.deepcopy(case), {}
    if step := upgrades.keep_defaults(case["keys"]):
        steps[step] = "The default has changed."
    while "refusal" in (result := _attempt(lambda: _run(_loader(case, work / "cache")))):
        before = copy.deepcopy(case)
        step = upgrades.follow(result["refusal"], case["keys"])
        if step is None or case == before:
            return result
        steps[step] = result["refusal"]

    def migrate() -> Keys:
        _prepare(case, work / "migrated_cache")
        return _view(_loader(case, work / "migrated_cache", "require"))

    if "state" in released:
        result["resumed"] = _attempt(lambda: _resume(_loader(case, work / "cache"), released["state"]))
        result["old cache"] = _attempt(lambda: _view(_loader(case, work / "old_cache", "require")))
        result["migrated cache"] = _attempt(migrate)
    return result | {"steps": steps}


def exports(case: Keys, work: Path, released: Keys) -> Keys:
    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def open_export() -> Keys:
        overrides = ["cache=require", f"cache_dir={work / 'export_cache'}"]
        loader = jpd.Loader.from_config(folder / "config.yaml", overrides, sharding=_sharding(case))
        return {"view": _view(loader), "after state": _resume(loader, released["state"])}

    if not (folder := _export_of(case, work)).exists():
        return {}
    before = contents()
    return _attempt(open_export) | {"is unchanged": contents() == before}


def main(role: str, cases_file: str, folder: str) -> None:
    logging.getLogger("jax_pretrain_data").setLevel(logging.ERROR)
    cases, work = json.loads(Path(cases_file).read_text()), Path(folder).resolve()
    for name in ("cache", "old_cache", "migrated_cache", "export_cache"):
        shutil.rmtree(work / name, ignore_errors=True)
    if role == "upgrade":
        for name in ("old_cache", "migrated_cache"):
            shutil.copytree(work / "release_cache", work / name)
    released = [{}] * len(cases)
    if role != "release":
        released = json.loads((work / "release.json").read_text())["cases"]
    action, results = {"release": release, "upgrade": upgrade, "exports": exports}[role], []
    for case, before in zip(cases, released, strict=True):
        try:
            results.append(action(case, work, before))
        except Exception as error:
            error.add_note(f"In the case {json.dumps(case)}")
            raise
    (work / f"{role}.json").write_text(json.dumps({"package": jpd.__file__, "cases": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])

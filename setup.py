from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="trainer_plugins",
    version="0.1.0",
    description="Optimizer offload, flattening and data parallelism for PaddleNLP's Trainer, one flag each.",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["trainer_plugins*"]),
    package_data={"trainer_plugins": ["py.typed"]},
    install_requires=(HERE / "requirements.txt").read_text(encoding="utf-8"),
    # Paddle is never a plain requirement: its CPU and GPU packages overwrite each other.
    extras_require={
        "cpu": ["paddlepaddle==3.3.1"],
        "dev": ["hypothesis", "mypy", "pytest", "ruff"],
    },
)

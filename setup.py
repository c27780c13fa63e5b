from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
PLAIN, PADDLENLP = (
    [line for line in part.splitlines() if line and not line.startswith("#")]
    for part in (HERE / "requirements.txt").read_text(encoding="utf-8").split("\n\n")
)
PADDLENLP_2 = [
    "paddlenlp==2.8.1",
    "aistudio-sdk==0.2.6",
    "datasets==2.21.0",
    "huggingface_hub==0.25.2",
    "numpy<2",
    "pip",
    "protobuf<7",  # for Paddle 2.6's fleet
    "pyarrow<22",
    "setuptools",
]

setup(
    name="trainer_plugins",
    version="0.1.0",
    description="Offload, flattening and data parallelism for PaddleNLP's Trainer, one flag each.",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["trainer_plugins*"]),
    entry_points={"console_scripts": ["trainer-plugins = trainer_plugins.__main__:main"]},
    package_data={"trainer_plugins": ["py.typed"]},
    # Neither Paddle nor a trainer is a plain requirement: Paddle's CPU and CUDA packages overwrite each other, and
    # installing either trainer breaks the other.
    install_requires=PLAIN,
    extras_require={
        "cpu": ["paddlepaddle==3.3.1", *PADDLENLP],
        "gpu": ["paddlepaddle-gpu==2.6.2", *PADDLENLP_2],  # PyPI has no later one
        "paddlenlp": PADDLENLP,
        "paddlenlp2": PADDLENLP_2,
        "paddleformers": ["paddleformers==1.2.0", "pip", "pyarrow<22", "setuptools"],
        "dev": ["hypothesis", "import-linter", "mypy", "pytest", "pytest-xdist>=3.8", "ruff"],
    },
)

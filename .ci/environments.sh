# Shared by the scripts that try fastnoise in clean environments. Source it from the checkout's root.
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Outside the checkout, so that only the installed package can be imported.
cp -r tests docs README.md "$scratch"
cd "$scratch"

# install_in NAME PIP_ARGUMENTS...: a new environment in which the main job runs.
install_in() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install -q --no-cache-dir "${@:2}"
    "$1/bin/python" -c "import fastnoise; fastnoise.show_config()"
    "$1/bin/fastnoise" report | tail -n 1
}

# test_in NAME [REQUIREMENT...]: the tests of the core and of the compiled interfaces.
test_in() {
    "$1/bin/pip" install -q pytest hypothesis mpmath Cython setuptools scikit-learn pandas numba "${@:2}"
    "$1/bin/pytest" -q -p no:cacheprovider \
        tests/core/test_{generator,accuracy,shapes}.py tests/sampling/test_{laws,reproducibility,samplers}.py \
        tests/gradients/test_gradients.py tests/analysis/test_{noise,verify}.py tests/training/test_sgd.py \
        tests/solvers/test_minimize.py tests/risks/test_streams.py tests/theory/test_{bounds,steady,catalogue}.py \
        tests/fuzz/test_core.py tests/integrations/test_compiled.py
}

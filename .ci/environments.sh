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

# test_in NAME: the core's tests and the compiled interfaces, on the NumPy and SciPy that are there.
test_in() {
    "$1/bin/pip" freeze | grep -E '^(numpy|scipy)==' >"$1/pinned"
    "$1/bin/pip" install -q -c "$1/pinned" pytest hypothesis mpmath Cython setuptools scikit-learn numba
    "$1/bin/pytest" -q -p no:cacheprovider \
        tests/test_{generator,laws,reproducibility,samplers,gradients,accuracy,noise,sgd,verify,fuzz}.py \
        tests/test_{minimize,streams,bounds,steady,catalogue,compiled}.py
}

# shellcheck shell=bash disable=SC2034
# Which tools the scripts use, where they are kept, and where the cluster can run.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

helm_package=kubernetes-helm=4.2.0
lint_packages=("$helm_package" actionlint=1.7.12 shellcheck=0.11.0 ruff=0.16.9 mypy=2.3.0 lua=5.4.8)
cluster_packages=("$helm_package" kubernetes-{server,node,client}"=1.34.3" etcd=3.4.16 prometheus=2.34.0)
# conda-forge's torch comes without CUDA, and so pip does not fetch its own.
evaluation_packages=(python=3.12 pip pytorch-cpu=2.13.0)
torch_wheels=(transformers==5.27.1 pytest)
evaluation_wheels=("lm-eval[api]==0.4.13" guidellm==0.8.1 accelerate "${torch_wheels[@]}")
store_packages=(seaweedfs=4.18)
# With its source, from which cargo builds the standard library for Arm.
cross_packages=(rust{,-src}"=1.95.0")
# By CUDA's major version.
nvrtc_wheels=([12]=nvidia-cuda-nvrtc-cu12==12.9.86 [13]=nvidia-cuda-nvrtc==13.0.88)

# A folder is named after its pins, so checkouts that pin differently can share the cache.
fingerprint() { cksum <<<"$*" | cut -d' ' -f1; }
lint_tools=$cache/lint-$(fingerprint "${lint_packages[@]}")
cluster_tools=$cache/cluster-$(fingerprint "${cluster_packages[@]}")
evaluation_tools=$cache/evaluation-$(fingerprint "${evaluation_packages[@]}" "${evaluation_wheels[@]}")
store_tools=$cache/stores-$(fingerprint "${store_packages[@]}")
cross_tools=$cache/cross-$(fingerprint "${cross_packages[@]}")
cni_plugins=/usr/lib/cni
busybox=$cache/busybox
linux=$cache/linux

# Prints why this machine cannot run the cluster, or nothing when it can.
cluster_obstacle() {
  if [[ $(uname -s) != Linux ]]; then
    echo "it needs Linux, and this is $(uname -s)"
  elif ! have apt-get; then
    echo "it needs Debian or Ubuntu, and there is no apt-get here"
  elif ((EUID != 0)); then
    echo "it needs root (try: sudo -E env PATH=\"\$PATH\" make ...)"
  elif ! unshare --net --mount --pid --fork true 2>/dev/null; then
    echo "it needs to make namespaces, which root may not do here (an unprivileged container?)"
  fi
}

require_cluster_support() {
  local obstacle
  obstacle=$(cluster_obstacle)
  [[ -z $obstacle ]] || die "the throwaway cluster cannot run: $obstacle.
Without Kubernetes:       cargo run --release -p plimsoll -- serve HuggingFaceTB/SmolLM2-135M-Instruct
On a cluster of your own: follow the Helm steps in docs/start/install.md"
}

# shellcheck shell=bash disable=SC2034
# Where one cluster lives. Everything follows from CLUSTER_DIR, so clusters can run side by side,
# and any checkout can find them.
# shellcheck source=scripts/lib/tools.sh
source "$(dirname "${BASH_SOURCE[0]}")/tools.sh"

require_cluster_support

cluster_dir=$(realpath -m "${CLUSTER_DIR:-/var/tmp/plimsoll-cluster}")
cluster_cgroup=plimsoll-$(fingerprint "$cluster_dir")
# The folder behind the demo's `models` volume.
cluster_models=$cluster_dir/models

# A second node lives in a folder of the first's, and is otherwise laid out as a cluster of its own.
second_node_dir=$cluster_dir/node-2
node=1
[[ ${cluster_dir##*/} != node-2 ]] || node=2
node_name=node-$node
# Each list has an entry for each IP family, the primary one first.
node_ips=() pod_networks=() service_networks=() default_routes=()
[[ ${CLUSTER_IP_FAMILY:=ipv4} =~ ^(ipv4|ipv6|dual)$ ]] ||
  die "CLUSTER_IP_FAMILY is '$CLUSTER_IP_FAMILY'; it must be ipv4, ipv6 or dual"
if [[ $CLUSTER_IP_FAMILY != ipv4 ]]; then
  node_ips+=("fd00:99::$node") pod_networks+=("fd00:244:0:$((node - 1))::/64") service_networks+=(fd00:96::/112) default_routes+=(::/0)
fi
if [[ $CLUSTER_IP_FAMILY != ipv6 ]]; then
  node_ips+=("10.99.0.$node") pod_networks+=("10.244.$((node - 1)).0/24") service_networks+=(10.96.0.0/16) default_routes+=(0.0.0.0/0)
fi
pause_image=localhost/pause:local
containerd_socket=/run/containerd/containerd.sock
# Seconds that any one step of starting may take.
start_timeout=${CLUSTER_TIMEOUT:-120}

with_commas() (IFS=, && echo "$*")

# Prints an address as the host of a URL.
url_host() { if [[ $1 == *:* ]]; then echo "[$1]"; else echo "$1"; fi; }

# Points kubectl and helm at this cluster, and away from the user's own settings and state.
use_cluster() {
  export CLUSTER_DIR=$cluster_dir PATH=$cluster_tools/bin:$PATH
  unset "${!HELM_@}" "${!KUBERNETES_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
  export KUBECONFIG=$cluster_dir/kubeconfig KUBECACHEDIR=$cluster_dir/kubectl KUBERC=off
  export HELM_{CACHE,CONFIG,DATA}_HOME="$cluster_dir/helm"
}

# share_model PLIMSOLL MODEL NAME: the pods have no route out, so the host downloads a model and shares it as a volume.
share_model() {
  say "Putting $2 on a volume"
  local snapshot
  snapshot=$("$1" pull "$2")
  mkdir -p "$cluster_models"
  rm -rf "${cluster_models:?}/$3"
  cp --recursive --dereference --reflink=auto "$snapshot" "$cluster_models/$3"
  chmod -R a+rX "$cluster_models"
}

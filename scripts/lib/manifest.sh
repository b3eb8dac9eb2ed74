# shellcheck shell=bash

# install_manifest HELM CHART: prints the install without Helm.
install_manifest() {
  cat <<END
# Generated from the chart. Do not edit: docs/start/install.md shows how to set the image.
# Apply the CRD first. It is in a file apart, so that deleting this one leaves the models.
apiVersion: v1
kind: Namespace
metadata:
  name: plimsoll-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
END
  "$1" template plimsoll "$2" --namespace plimsoll-system --set installCRD=false
}

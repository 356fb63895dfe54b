name: Set up roi
description: Puts roi on the PATH, so that `roi run PROGRAM` has an RDMA device.

inputs:
  tarball:
    description: The path or URL of a tarball from `make dist`. Without one, roi is built from this source.
    default: ""

runs:
  using: composite
  steps:
    - shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
      run: |
        "$GITHUB_ACTION_PATH/packaging/set-up" "$RUNNER_TEMP/roi" "$TARBALL"
        echo "$RUNNER_TEMP/roi/bin" >>"$GITHUB_PATH"

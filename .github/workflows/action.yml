# Tries the action on a hosted runner. It is also how actionlint comes to read action.yml.
name: action
on: workflow_dispatch
permissions:
  contents: read

jobs:
  demo:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./
      - run: scripts/install-deps demo && scripts/demo roi

# Runs checks to the end, counting passes and failures. Source it from the root.
set -uo pipefail

passed=0
failed=0

# Counts a command as one check.
step() {
  echo "== $*"
  if "$@"; then ((++passed)); else ((++failed)); fi
}

# Runs `bazel test`, counting each test target as one check.
bazel_tests() {
  echo "== tools/bazel test $*"
  local log status good bad
  log=$(mktemp)
  tools/bazel test --keep_going --color=no --curses=no \
    --show_progress_rate_limit=60 "$@" 2>&1 | tee "$log"
  status=${PIPESTATUS[0]}
  good=$(grep -cE '^//.* PASSED in ' "$log")
  bad=$(grep -cE '^//.* (FAILED|TIMEOUT|NO STATUS)' "$log")
  rm "$log"
  # A build error fails no test.
  if ((status != 0 && bad == 0)); then bad=1; fi
  ((passed += good, failed += bad))
}

finish() {
  tools/bazel shutdown
  echo "$passed passed, $failed failed"
  ((failed == 0))
}

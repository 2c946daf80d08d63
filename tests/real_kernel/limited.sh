#!/bin/sh
# Runs a command in the guest, in a new memory cgroup, as each start of a container gets one.
set -e
if [ "$CGROUP" = v1 ]; then
  group=/sys/fs/cgroup/memory/job-$$ limit=memory.limit_in_bytes
else
  group=/sys/fs/cgroup/job-$$ limit=memory.max
fi
mkdir "$group"
echo "${LIMIT_MIB}M" >"$group/$limit"
if [ "$CGROUP" = v2_group ]; then echo 1 >"$group/memory.oom.group"; fi
echo $$ >"$group/cgroup.procs"
exec "$@"

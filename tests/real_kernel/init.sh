#!/busybox sh
# The guest's first process. If it fails, the kernel panics and QEMU ends.
set -e
/busybox mkdir -p /bin /host
/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done

share() { mount -t 9p -o "trans=virtio,msize=262144,$3" "$1" "$2"; }
share host /host ro,cache=loose
cd /host
mount -t proc none proc
mount -t sysfs none sys
mount -t devtmpfs none dev
mount -t tmpfs none run
mkdir dev/shm run/bin run/tmp run/work
mount -t tmpfs none dev/shm
share work run/work cache=mmap
cp /limited run/bin/

cd sys/fs/cgroup
if [ "$CGROUP" = v1 ]; then
  mount -t tmpfs none "$PWD" && cd "$PWD"
  mkdir memory
  mount -t cgroup -o memory none memory
else
  mount -t cgroup2 none "$PWD" && cd "$PWD"
  echo +memory >cgroup.subtree_control
fi

export PATH=/run/bin:/usr/sbin:/usr/bin:/bin TMPDIR=/run/tmp
/busybox chroot /host /bin/sh -c 'cd /run/work && . ./commands.sh'
sync
poweroff -f

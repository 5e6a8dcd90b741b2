package sqlite

import "golang.org/x/sys/unix"

const (
	lostAtRestart = "so a restart of the host forgets all records"
	maybeShared   = "which is unsafe if another host or virtual machine uses the file too"
)

var fileSystems = map[uint32]fileSystem{
	unix.NFS_SUPER_MAGIC:  {name: "NFS", isRemote: true},
	unix.CIFS_SUPER_MAGIC: {name: "SMB", isRemote: true},
	unix.SMB2_SUPER_MAGIC: {name: "SMB", isRemote: true},
	unix.CEPH_SUPER_MAGIC: {name: "CephFS", isRemote: true},

	unix.FUSE_SUPER_MAGIC:      {name: "FUSE", risk: maybeShared},
	unix.V9FS_MAGIC:            {name: "9P", risk: maybeShared},
	unix.TMPFS_MAGIC:           {name: "tmpfs", risk: lostAtRestart},
	unix.RAMFS_MAGIC:           {name: "ramfs", risk: lostAtRestart},
	unix.OVERLAYFS_SUPER_MAGIC: {name: "overlayfs", risk: "so a new container forgets all records; put it on a volume"},
}

func fileSystemOf(path string) fileSystem {
	var stats unix.Statfs_t
	if err := unix.Statfs(path, &stats); err != nil {
		return fileSystem{}
	}
	return fileSystems[uint32(stats.Type)]
}

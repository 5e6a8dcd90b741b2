//go:build unix && !aix

package sqlite

import (
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const forOthers = 0o007

// copyAccess gives file the owner, the group and the mode of model, as far as this user may.
// Otherwise a look at the store by root would leave files that lock the service out.
func copyAccess(file *os.File, model fs.FileInfo) {
	owner := model.Sys().(*syscall.Stat_t)
	_ = file.Chown(int(owner.Uid), -1) // only root may
	if err := file.Chown(-1, int(owner.Gid)); err != nil {
		return // the mode would open the file to the wrong group
	}
	_ = file.Chmod(model.Mode().Perm() &^ forOthers) // not every file system has modes
}

func isOpenToAll(info fs.FileInfo) bool { return info.Mode()&forOthers != 0 }

func checkWritable(path string) error {
	return unix.Faccessat(unix.AT_FDCWD, path, unix.W_OK, unix.AT_EACCESS)
}

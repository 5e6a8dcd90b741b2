//go:build unix && !aix

package sqlite

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const forOthers = 0o007

// makeLike makes an empty file with the mode and the owner of model, unless there is a file already.
//
// The file gets them under another name. Otherwise it would lock out another user who starts
// at the same moment, and would do so for good if this process were killed in between.
func makeLike(model, path string) error {
	if exists(path) {
		return nil
	}
	info, err := os.Stat(model)
	if err != nil {
		return err
	}
	draft, err := os.CreateTemp(folderOf(path), ".dedup-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	copyAccess(draft, info)
	if err := draft.Close(); err != nil {
		return err
	}
	// A rename could replace a file that another process has just made.
	if err := os.Link(draft.Name(), path); err == nil || errors.Is(err, fs.ErrExist) {
		return nil
	}
	return makeInPlace(path, info)
}

// makeInPlace is for a file system without hard links.
func makeInPlace(path string, model fs.FileInfo) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, privateFile)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	copyAccess(file, model)
	return file.Close()
}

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

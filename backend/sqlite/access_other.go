//go:build !unix || aix

package sqlite

import (
	"io/fs"
	"os"
)

// On Windows a file has no mode, and inherits the access rights of its folder.

func copyAccess(*os.File, fs.FileInfo) {}

func isOpenToAll(fs.FileInfo) bool { return false }

func checkWritable(string) error { return nil }

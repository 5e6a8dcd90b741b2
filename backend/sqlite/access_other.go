//go:build !unix || aix

package sqlite

import "io/fs"

// On Windows a file has no mode, and inherits the access rights of its folder.

func makeLike(_, _ string) error { return nil }

func isOpenToAll(fs.FileInfo) bool { return false }

func checkWritable(string) error { return nil }

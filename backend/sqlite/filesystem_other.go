//go:build !linux

package sqlite

func fileSystemOf(string) fileSystem { return fileSystem{} }

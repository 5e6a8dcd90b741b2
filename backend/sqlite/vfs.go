package sqlite

import (
	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

const vfsName = "dedup"

func init() { vfs.Register(vfsName, storeVFS{vfs.Find("os").(vfs.VFSFilename)}) }

// A storeVFS is the driver's way to open files, with a [walFile] for the WAL.
//
// It also gives a database's journal and companions the mode and the owner of the database. The driver
// would make them readable by all. To make them before the connection opens would not do, since
// a process that closes its connection may delete them. It cannot do so while SQLite is opening them.
type storeVFS struct{ vfs.VFSFilename }

func (v storeVFS) OpenFilename(name *vfs.Filename, flags vfs.OpenFlag) (vfs.File, vfs.OpenFlag, error) {
	var err error
	switch {
	case flags&vfs.OPEN_WAL != 0:
		err = makeCompanions(name.Database())
	case flags&vfs.OPEN_MAIN_JOURNAL != 0 && flags&vfs.OPEN_CREATE != 0:
		err = makeLike(name.Database(), name.String())
	}
	if err != nil {
		return nil, flags, vfs.SystemError(err, sqlite3.CANTOPEN)
	}
	file, granted, err := v.VFSFilename.OpenFilename(name, flags)
	if err == nil && flags&vfs.OPEN_WAL != 0 {
		file = &walFile{File: file}
	}
	return file, granted, err
}

func makeCompanions(database string) error {
	if err := checkWALIsKept(database); err != nil {
		return err
	}
	if err := makeLike(database, database+walSuffix); err != nil {
		return err
	}
	return makeLike(database, database+shmSuffix)
}

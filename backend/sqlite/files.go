package sqlite

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

// A database in use has two companions, whose names have these endings: its WAL, and the WAL's index, which also has the locks.
const (
	walSuffix = "-wal"
	shmSuffix = "-shm"
)

// An openFile is a file that the connection has open, and the path by which other processes find it.
type openFile struct {
	path string
	info fs.FileInfo
}

// A fileSet is the database and then its companions.
type fileSet []openFile

func withCompanions(main openFile, resolved string) (fileSet, error) {
	files := fileSet{main}
	for _, path := range []string{resolved + walSuffix, resolved + shmSuffix} {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		files = append(files, openFile{path, info})
	}
	return files, nil
}

// checkInPlace fails if a file was deleted or replaced. SQLite would go on with the old one, and this process would win
// keys that others win too. The store does not open the new file by itself, since that would silently forget all records.
func (files fileSet) checkInPlace() error {
	for _, file := range files {
		info, err := os.Stat(file.path)
		if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(info, file.info) {
			return fmt.Errorf("%s was deleted or replaced while in use; stop all processes that use it, and then start them again", file.path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// partlyDeleted is the refusal to make one file anew beside old ones. A process may still be using those, and the mix would be corrupt.
func partlyDeleted(database, missing string) error {
	return fmt.Errorf("%s was deleted or emptied, and its records are lost; to go on without them, stop all processes that use it, and delete what is left of %s and %s",
		missing, database+walSuffix, database+shmSuffix)
}

const vfsName = "dedup"

func init() { vfs.Register(vfsName, privateVFS{vfs.Find("os").(vfs.VFSFilename)}) }

// A privateVFS gives a database's journal and companions the mode and the owner of the database. The driver
// would make them readable by all. To make them before the connection opens would not do, since
// a process that closes its connection may delete them. It cannot do so while SQLite is opening them.
type privateVFS struct{ vfs.VFSFilename }

func (v privateVFS) OpenFilename(name *vfs.Filename, flags vfs.OpenFlag) (vfs.File, vfs.OpenFlag, error) {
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
	return v.VFSFilename.OpenFilename(name, flags)
}

func makeCompanions(database string) error {
	wal, shm := database+walSuffix, database+shmSuffix
	if exists(shm) && !exists(wal) { // in this order, since another process may be making the WAL and then its index
		return partlyDeleted(database, wal)
	}
	if err := makeLike(database, wal); err != nil {
		return err
	}
	return makeLike(database, shm)
}

// makeLike makes an empty file with the mode and the owner of model, unless there is a file already.
func makeLike(model, path string) error {
	info, err := os.Stat(model)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, privateFile)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	copyAccess(file, info)
	return file.Close()
}

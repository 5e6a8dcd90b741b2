package sqlite

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// A database in use has two companions: its WAL, and the WAL's index, which also has the locks.
// It has a journal only while it is being made.
const (
	walSuffix     = "-wal"
	shmSuffix     = "-shm"
	journalSuffix = "-journal"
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
			return fmt.Errorf("%s was deleted or replaced while in use; stop all processes that use it, "+
				"and before they start on another database, delete the old one's -wal and -shm files", file.path)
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

// checkWALIsKept looks for the index first, since another process may be making the WAL and then its index.
func checkWALIsKept(database string) error {
	if exists(database+shmSuffix) && !exists(database+walSuffix) {
		return partlyDeleted(database, database+walSuffix)
	}
	return nil
}

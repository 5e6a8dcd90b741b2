package sqlite

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/ncruces/go-sqlite3"

	"github.com/dedup/dedup/backend"
)

// This file decides whether the store may use a path. It does so without SQLite, which
// changes a database even to read it: it makes files beside it, and replays its journal.

const (
	privateFile   = 0o600
	privateFolder = 0o700
	sharedFile    = 0o660
	groupMayWrite = 0o020
)

// claimFile makes the file if it is missing, and otherwise checks that it is empty or a store's.
func claimFile(path string) (openFile, error) {
	if err := preparePlace(path); err != nil {
		return openFile{}, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, privateFile)
	if err != nil {
		return openFile{}, err
	}
	defer file.Close()
	if err := checkHeader(file); err != nil {
		return openFile{}, err
	}
	info, err := file.Stat()
	if err != nil {
		return openFile{}, err
	}
	// Such a mode comes from a umask, as after touch or cp. One that opens the file only to a group is somebody's choice.
	if isOpenToAll(info) {
		_ = file.Chmod(closedMode(info.Mode())) // only the owner can; Audit reports a file that stays open
	}
	return openFile{path, info}, nil
}

// closedMode keeps the rights of a group that may write, since that is how users share a store.
func closedMode(mode fs.FileMode) fs.FileMode {
	if mode&groupMayWrite != 0 {
		return sharedFile
	}
	return privateFile
}

// preparePlace makes the folder if it is missing, and refuses a place where the store would not be safe.
func preparePlace(path string) error {
	if err := os.MkdirAll(folderOf(path), privateFolder); err != nil {
		return err
	}
	// SQLite puts the companions beside the file that a link leads to.
	resolved, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) && isLink(path) {
		return badPath("%s is a link to a file that does not exist", path)
	}
	if err == nil {
		path = resolved
	}
	if system := fileSystemOf(folderOf(path)); system.isRemote {
		return badPath("%s is on %s, where two hosts could both win a key; use a local disk", path, system.name)
	}

	// The WAL is looked for first, since a process that is making the store makes the WAL last.
	hasWAL := exists(path + walSuffix)
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return badPath("%s is a folder or a device, and not a file", path)
	}
	if hasWAL && (errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0) {
		return partlyDeleted(path, path)
	}

	// SQLite would not say why it fails, or would open the store for reading only.
	for _, needed := range []string{folderOf(path), path + walSuffix, path + shmSuffix, path + journalSuffix} {
		if err := checkWritable(needed); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%s: %w", needed, err)
		}
	}
	return nil
}

// folderOf is filepath.Dir, but keeps a "..", which after a link leads elsewhere.
func folderOf(path string) string {
	folder, _ := filepath.Split(path)
	return folder
}

// These are from https://sqlite.org/fileformat.html.
const (
	headerSize      = 100
	magic           = "SQLite format 3\x00"
	applicationIDAt = 68
)

func checkHeader(file *os.File) error {
	header, err := readHeader(file)
	// While a database is being made, or if its maker was killed, it has a journal and may start with zeros.
	if bytes.Equal(header, make([]byte, headerSize)) {
		if hasJournal(file.Name()) {
			return nil
		}
		header, err = readHeader(file) // its maker may just have finished
	}
	switch {
	case err != nil:
		return err
	case len(header) == 0:
		return nil
	case len(header) < headerSize || !bytes.HasPrefix(header, []byte(magic)):
		return badPath("%s is not a SQLite database; name a file that does not exist yet", file.Name())
	case binary.BigEndian.Uint32(header[applicationIDAt:]) != applicationID:
		return badPath("%s is another program's database; the store needs a file of its own", file.Name())
	}
	return nil
}

func readHeader(file *os.File) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(file, 0, headerSize))
}

func hasJournal(path string) bool {
	resolved, err := filepath.EvalSymlinks(path)
	return err == nil && exists(resolved+journalSuffix)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// isMissing is false also where this user may not look.
func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

func isLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

// blamePath makes an ErrInvalid of a failure to open that trying again will not mend.
func blamePath(path string, err error) error {
	switch {
	case errors.Is(err, backend.ErrInvalid):
		return err
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS), errors.Is(err, sqlite3.READONLY):
		return badPath("this user must be able to write to %s and to its folder: %w", path, err)
	case errors.Is(err, syscall.ENOTDIR), errors.Is(err, syscall.ELOOP), errors.Is(err, syscall.ENAMETOOLONG),
		errors.Is(err, syscall.EINVAL), errors.Is(err, fs.ErrExist):
		return badPath("no file can have this path: %w", err)
	case errors.Is(err, sqlite3.CORRUPT), errors.Is(err, sqlite3.NOTADB):
		return badPath("%s is damaged: %w", path, err)
	case errors.Is(err, sqlite3.IOERR_SHMSIZE): // the driver drops the system's error
		return fmt.Errorf("sqlite: opening %s: %w: the disk has no room for the -shm file: %w", path, backend.ErrFull, err)
	}
	return fmt.Errorf("sqlite: opening %s: %w", path, explain(err))
}

func badPath(format string, args ...any) error {
	return fmt.Errorf("%w: store URL: %w", backend.ErrInvalid, fmt.Errorf(format, args...))
}

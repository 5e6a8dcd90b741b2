package sqlite

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/ncruces/go-sqlite3/vfs"
)

// A disk lies under the store's own file layer, and knows what a power cut would leave of the WAL.
type disk struct {
	vfs.VFSFilename
	synced   []byte
	writeErr error // if set, a write to the WAL stops halfway
	syncErr  error
}

// openOnDisk is only for tests that are not parallel, since it replaces the VFS of the whole process.
func openOnDisk(t *testing.T, path string) (*store, *disk) {
	original := vfs.Find(vfsName).(storeVFS)
	d := &disk{VFSFilename: original.VFSFilename}
	vfs.Register(vfsName, storeVFS{d})
	defer vfs.Register(vfsName, original)
	s := openAt(t, path)
	s.endPurge() // so that only the test's calls reach the disk
	return s, d
}

func (d *disk) OpenFilename(name *vfs.Filename, flags vfs.OpenFlag) (vfs.File, vfs.OpenFlag, error) {
	file, granted, err := d.VFSFilename.OpenFilename(name, flags)
	if err == nil && flags&vfs.OPEN_WAL != 0 {
		file = &walOnDisk{file, d, name.String()}
	}
	return file, granted, err
}

// afterPowerCut opens a copy of the store that has only the synced part of the WAL.
func (d *disk) afterPowerCut(t *testing.T, path string) *store {
	copied := newPath(t)
	database, err := os.ReadFile(path)
	must(t, errors.Join(err, os.WriteFile(copied, database, privateFile), os.WriteFile(copied+walSuffix, d.synced, privateFile)))
	return openAt(t, copied)
}

type walOnDisk struct {
	vfs.File
	disk *disk
	path string
}

func (w *walOnDisk) WriteAt(p []byte, offset int64) (int, error) {
	if w.disk.writeErr != nil {
		n, _ := w.File.WriteAt(p[:len(p)/2], offset)
		return n, w.disk.writeErr
	}
	return w.File.WriteAt(p, offset)
}

func (w *walOnDisk) Sync(vfs.SyncFlag) (err error) {
	if w.disk.syncErr != nil {
		return w.disk.syncErr
	}
	w.disk.synced, err = os.ReadFile(w.path)
	return err
}

func TestAnAnsweredWriteSurvivesAPowerCut(t *testing.T) {
	path := newPath(t)
	s, disk := openOnDisk(t, path)
	// The large values bring on checkpoints, after which the WAL begins anew over its old frames.
	for i, size := range []int{10, 10, 600 << 10, 600 << 10, 10, 10} {
		ops := creates(fmt.Sprint(i), 1, size)
		ops[0].TTL = time.Hour
		must(t, s.send(t.Context(), ops))
		wantValue(t, disk.afterPowerCut(t, path), ops[0].Key, ops[0].Value)
	}
}

func TestNobodyIsToldOfAWriteThatTheDiskRefused(t *testing.T) {
	for name, fail := range map[string]func(*disk, error){
		"write": func(d *disk, err error) { d.writeErr = err },
		"sync":  func(d *disk, err error) { d.syncErr = err },
	} {
		t.Run(name, func(t *testing.T) {
			path, ctx := newPath(t), t.Context()
			s, disk := openOnDisk(t, path)
			other := openAt(t, path)
			must(t, errOf(s.Create(ctx, "first", mine, time.Hour)))
			fail(disk, syscall.EIO)
			wantError(t, errOf(s.Create(ctx, "k", mine, time.Hour)), "I/O error")
			fail(disk, nil)
			wantValue(t, s, "k", nil)

			// The other's commit takes the place of the failed one in the WAL, and must not be written over.
			must(t, errOf(other.Create(ctx, "k", theirs, time.Hour)))
			must(t, errOf(s.Create(ctx, "last", mine, time.Hour)))
			restarted := disk.afterPowerCut(t, path)
			wantValue(t, restarted, "k", theirs)
			wantValue(t, restarted, "last", mine)
		})
	}
}

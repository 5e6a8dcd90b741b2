package sqlite

import (
	"time"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

// A checkpoint copies the WAL to the database, so that the WAL can begin anew. All writers wait meanwhile.
// A long WAL is cheaper, since a page that it has several times is copied once. So the
// WAL gets as long as the disk can copy in about checkpointTime, within these limits.
const (
	minWALPages    = 1 << 20 / pageSize
	maxWALPages    = 32 << 20 / pageSize
	checkpointTime = 100 * time.Millisecond
)

// A checkpointer stands in for SQLite's automatic checkpoint. That one lets other processes
// write while it copies, so under load it never reaches the end of the WAL, which then grows for ever.
type checkpointer struct {
	pages int // in the WAL, after this connection's latest commit
	limit int
}

// attach also turns the automatic checkpoint off.
func (c *checkpointer) attach(conn *conn) {
	c.limit = minWALPages
	conn.WALHook(func(_ *sqlite3.Conn, _ string, pages int) error {
		c.pages = pages
		return nil
	})
}

func (c *checkpointer) runIfDue(conn *conn) {
	if c.pages < c.limit {
		return
	}
	c.pages = 0
	began := time.Now()
	_, _, err := conn.WALCheckpoint("main", sqlite3.CHECKPOINT_RESTART)
	if err != nil {
		return // A lock is taken, or the disk is full. The records are safe in the WAL, and the next commit tries again.
	}
	c.limit = nextWALLimit(c.limit, time.Since(began))
}

// nextWALLimit scales a limit by the time that its checkpoint took. After 400 ms it is a quarter. It at most doubles.
func nextWALLimit(limit int, took time.Duration) int {
	fitting := time.Duration(limit) * checkpointTime / max(took, checkpointTime/2)
	return min(max(int(fitting), minWALPages), maxWALPages)
}

// A walFile writes a commit with one system call, where SQLite makes two for each page. Under load, that serves a quarter more calls.
//
// It holds writes back until Sync. That is safe because of two settings. With cache_spill off, SQLite writes
// to the WAL only in a commit. With synchronous=FULL, it calls Sync before any connection may read that commit.
type walFile struct {
	vfs.File
	pending []byte
	offset  int64 // of pending, in the file
}

func (w *walFile) WriteAt(p []byte, offset int64) (int, error) {
	if offset != w.offset+int64(len(w.pending)) {
		if err := w.writePending(); err != nil {
			return 0, err
		}
		w.offset = offset
	}
	w.pending = append(w.pending, p...)
	return len(p), nil
}

func (w *walFile) Sync(flags vfs.SyncFlag) error {
	if err := w.writePending(); err != nil {
		return err
	}
	return w.File.Sync(flags)
}

func (w *walFile) writePending() error {
	data := w.pending
	w.pending = w.pending[:0] // also if the write fails, since SQLite then rolls back
	if len(data) == 0 {
		return nil
	}
	_, err := w.File.WriteAt(data, w.offset)
	return err
}

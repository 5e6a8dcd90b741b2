package bench

import (
	"context"
	"database/sql"
	"net/url"
	"path/filepath"
	"testing"
	"time"

	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/dedup/dedup/internal/storetest"
)

// These measure the disk under TMPDIR, which must not be a tmpfs.

func BenchmarkSQLiteAcquire(b *testing.B) {
	peer, f := newSQLitePeer(b), field{b: b}
	f.add("INSERT ... ON CONFLICT", func(ctx context.Context, key string) error { return peer.claim(ctx, key, owner()) })
	f.add("Acquire", acquire(storetest.Open(b, storetest.SQLiteURL(b))))
	f.compare()
}

func BenchmarkSQLiteDo(b *testing.B) {
	peer, f := newSQLitePeer(b), field{b: b}
	f.add("INSERT, then UPDATE", func(ctx context.Context, key string) error {
		me := owner()
		if err := peer.claim(ctx, key, me); err != nil {
			return err
		}
		return changesOneRow(peer.update.ExecContext(ctx, result, time.Now().Add(time.Hour).UnixMicro(), key, []byte(me)))
	})
	f.add("Do", firstDo(storetest.Open(b, storetest.SQLiteURL(b))))
	f.compare()
}

// A sqlitePeer is the hand-written way, with prepared statements, and with the store's driver, durability and indexes.
// It has one connection, so that its callers queue in the process and never sleep for the file's lock.
type sqlitePeer struct{ insert, update *sql.Stmt }

func newSQLitePeer(b *testing.B) (peer sqlitePeer) {
	path := url.PathEscape(filepath.Join(b.TempDir(), "peer.db"))
	db, err := sql.Open("sqlite3", "file:"+path+"?_pragma=journal_mode(wal)&_pragma=synchronous(full)&_pragma=fullfsync(on)")
	must(b, err)
	b.Cleanup(func() { must(b, db.Close()) })
	db.SetMaxOpenConns(1)
	must(b, errOf(db.Exec(`CREATE TABLE locks (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires_at INTEGER NOT NULL);
		CREATE INDEX locks_expires_at ON locks (expires_at)`)))
	peer.insert, err = db.Prepare(`INSERT INTO locks VALUES (?, ?, ?) ON CONFLICT DO NOTHING`)
	must(b, err)
	peer.update, err = db.Prepare(`UPDATE locks SET value = ?, expires_at = ? WHERE key = ? AND value = ?`)
	must(b, err)
	return peer
}

func (p sqlitePeer) claim(ctx context.Context, key, owner string) error {
	return changesOneRow(p.insert.ExecContext(ctx, key, []byte(owner), time.Now().Add(ttl).UnixMicro()))
}

func changesOneRow(outcome sql.Result, err error) error {
	if err != nil {
		return err
	}
	rows, err := outcome.RowsAffected()
	return expect(rows == 1, err)
}

package sqlite

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/url"
	"os"
	"time"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

// The schema is part of the stored format, and so are these two numbers in the file's header.
//
//go:embed schema.sql
var schema string

const (
	applicationID = 0x64647570 // "ddup"
	formatVersion = 1
)

// pageSize is small because keys are hashes. Each new record changes another page of their index, and the whole page is written.
const pageSize = 1024

// settings last as long as the connection, and change nothing in an existing file. A [walFile] depends on synchronous and cache_spill.
// On macOS only fullfsync reaches the disk. The WAL is cut back only if it has grown well beyond its usual size.
var settings = fmt.Sprintf(`
	PRAGMA page_size = %d;
	PRAGMA synchronous = FULL;
	PRAGMA cache_spill = OFF;
	PRAGMA fullfsync = ON;
	PRAGMA journal_size_limit = %d;
	PRAGMA temp_store = MEMORY;`, pageSize, maxWALPages*pageSize*5/4)

func openDatabase(ctx context.Context, path string, clock func() time.Time) (*database, error) {
	if !vfs.SupportsSharedMemory {
		return nil, badPath("this system lacks the file locks that the store needs")
	}
	main, err := claimFile(path)
	if err != nil {
		return nil, blamePath(path, err)
	}
	// Only a URI can name a VFS.
	opened, err := sqlite3.OpenFlags("file:"+url.PathEscape(path)+"?vfs="+vfsName, sqlite3.OPEN_READWRITE|sqlite3.OPEN_URI)
	if err != nil {
		return nil, blamePath(path, err)
	}
	db := &database{clock: clock, inUse: make(chan struct{}, 1), conn: &conn{opened, map[string]*sqlite3.Stmt{}}}
	if err := db.setUp(ctx, main); err != nil {
		return nil, errors.Join(blamePath(path, err), db.close())
	}
	return db, nil
}

func (db *database) setUp(ctx context.Context, main openFile) error {
	resolved := db.conn.Filename("main").String() // without links
	err := retryWhileBusy(ctx, db.conn.makeReady)
	if errors.Is(err, sqlite3.CANTOPEN) {
		return cmp.Or(checkWALIsKept(resolved), err) // the driver drops the cause that the VFS gave
	}
	if err != nil {
		return err
	}
	db.checkpointer.attach(db.conn)
	db.files, err = withCompanions(main, resolved)
	if err != nil {
		return err
	}
	// A process may have been killed between writing a commit and flushing it. The first to open
	// the file afterwards finds that commit, and must not answer from it before the disk has it.
	return flush(resolved + walSuffix)
}

// makeReady can be repeated, also by several processes at once.
func (c *conn) makeReady() error {
	if err := c.Exec(settings); err != nil {
		return err
	}
	// The schema comes before the change to WAL, so that the file's own header has the application id from its first write on.
	if err := c.createIfEmpty(); err != nil {
		return err
	}
	version, err := c.version()
	if err != nil {
		return err
	}
	if version != formatVersion {
		return badPath("the file has format version %d, and this release knows only %d", version, formatVersion)
	}
	var mode string
	err = c.query(`PRAGMA journal_mode = WAL`, func(r row) { mode = r.ColumnText(0) })
	if err != nil {
		return err
	}
	if mode != "wal" {
		return badPath("the file cannot have a WAL, and stays in the journal mode %s", mode)
	}
	_, err = c.version() // a read opens the WAL
	return err
}

func (c *conn) createIfEmpty() error {
	version, err := c.version()
	if err != nil || version != 0 {
		return err
	}
	if err := c.run(`BEGIN EXCLUSIVE`); err != nil {
		return err
	}
	return c.commit(func() error {
		version, err := c.version() // another process may have been faster
		if err != nil || version != 0 {
			return err
		}
		return c.Exec(fmt.Sprintf(`PRAGMA application_id = %d; PRAGMA user_version = %d; %s`, applicationID, formatVersion, schema))
	})
}

// version returns 0 for an empty file.
func (c *conn) version() (version int, err error) {
	err = c.query(`PRAGMA user_version`, func(r row) { version = r.ColumnInt(0) })
	return version, err
}

func flush(path string) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

package mysql_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// isCommitting also finds a statement that commits by itself.
const isCommitting = `(info LIKE '%COMMIT%' OR info LIKE '/* dedup %') AND id <> CONNECTION_ID()`

// sessions counts the server's sessions that meet a condition.
func (s *site) sessions(condition string) (count int) {
	must(s.T, s.admin.QueryRow(`SELECT COUNT(*) FROM information_schema.processlist WHERE `+condition).Scan(&count))
	return count
}

// The server keeps the connection of a commit that waits, also after its client has closed it.
func TestAbandonedCommitsCountAgainstThePool(t *testing.T) {
	t.Parallel()
	const pool = 4
	s := startSite(t, slices.Concat(testserver.SemiSync, []string{"rpl-semi-sync-master-enabled=OFF"})...)
	s.exec(`CREATE USER app IDENTIFIED BY 'secret'; GRANT ALL ON ` + s.database + `.* TO app`) // who may not see the sessions of others
	proxy := testserver.NewProxy(t, s.addr)
	sent := make(chan *testserver.Conn, 1)
	proxy.FilterRequests(func(c *testserver.Conn, request []byte) []byte {
		switch {
		case bytes.Contains(request, []byte("abandoned")):
			sent <- c
		case bytes.Contains(request, []byte("DELETE dedup_records")): // the purger's commit would wait too
			c.Cut()
			return nil
		}
		return request
	})
	asApp := func(text string) string { return strings.Replace(text, "dedup:", "app:", 1) }

	for name, open := range map[string]func() backend.Store{
		"its own pool": func() backend.Store {
			return storetest.OpenStore(t, fmt.Sprint(asApp(s.via(proxy.Addr).url()), "&pool_max_conns=", pool))
		},
		"a borrowed pool": func() backend.Store {
			db := s.poolAt(asApp(s.via(proxy.Addr).dsn("multiStatements=true")))
			db.SetMaxOpenConns(pool)
			return s.borrow(db)
		},
	} {
		store := open()
		must(t, errOf(store.Get(t.Context(), "k")))
		s.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON`) // and there is no replica
		for waiting := 1; waiting < pool; waiting++ {
			outcome := make(chan error, 1)
			go func() { outcome <- errOf(store.Create(t.Context(), "abandoned"+rand.Text(), value, time.Hour)) }()
			conn := <-sent
			s.await("the commit to wait", fmt.Sprint(`SELECT COUNT(*) = `, waiting, ` FROM information_schema.processlist WHERE `, isCommitting))
			conn.Cut()
			if err := <-outcome; err == nil {
				t.Error("a call whose connection was cut got an answer")
			}
		}
		for range 10 {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			if _, err := store.Create(ctx, rand.Text(), value, time.Hour); err == nil {
				t.Errorf("on %s, a call got an answer without the replica", name)
			}
			cancel()
		}
		if waiting := s.sessions(isCommitting); waiting != pool-1 {
			t.Errorf("on %s of %d, %d commits are waiting, and one connection must be left to ask about them", name, pool, waiting)
		}

		s.stopWaiting()
		must(t, errOf(store.Create(t.Context(), rand.Text(), value, time.Hour)))
		must(t, store.Close())
	}
}

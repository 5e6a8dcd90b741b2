package mysql_test

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/storetest"
)

func create(key string) dispatch.Op { return batchtest.Op(dispatch.Create, key) }

// awaitWaiters waits until n of the store's batches are at their first write. A rival's lock keeps them there.
func (s *site) awaitWaiters(n int) {
	s.Helper()
	s.await("calls to wait for the row", fmt.Sprint(`SELECT count(*) = `, n, ` FROM information_schema.processlist
		WHERE db = DATABASE() AND info LIKE '/* dedup % INSERT INTO dedup_records%' AND `, byServer(`time_ms > 50`, `id IN (SELECT processlist_id
			FROM performance_schema.threads JOIN performance_schema.data_lock_waits ON thread_id = requesting_thread_id)`)))
}

func batchActsInOrder(s *site) {
	send := batchtest.To(s.open())
	batchtest.ActsInOrder(s.T, send)
	batchtest.PatchesActInOrder(s.T, send)
}

func batchTakesOneRoundTrip(s *site) {
	proxy := testserver.NewProxy(s.T, s.addr)
	requests := make(chan struct{}, 100)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("'mine")) && bytes.Contains(request, []byte("START TRANSACTION")) && bytes.Contains(request, []byte(" COMMIT;")) {
			requests <- struct{}{}
		}
		return request
	})
	near := s.via(proxy.Addr)
	for _, store := range []backend.Store{near.open(), s.borrow(near.pool("multiStatements=true"))} {
		var ops []dispatch.Op
		for kind := dispatch.Create; kind <= dispatch.Fence; kind++ {
			ops = append(ops, batchtest.Op(kind, fmt.Sprint("mine", kind)))
		}
		ops[len(ops)-1].Old = value
		for _, call := range batchtest.To(store)(s.Context(), ops...) {
			must(s.T, call.Err)
		}
	}
	if len(requests) != 2 {
		s.Errorf("%d of 2 batches were sent whole", len(requests))
	}
}

// Vitess parses no clause after COMMIT or ROLLBACK.
func transactionsEndWithABareWord(s *site) {
	proxy, ending := testserver.NewProxy(s.T, s.addr), regexp.MustCompile(`(COMMIT|ROLLBACK)\b[^;]*`)
	var endings sync.Map
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		for _, statement := range ending.FindAll(request, -1) {
			endings.Store(string(statement), true)
		}
		return request
	})
	store := s.borrow(s.via(proxy.Addr).pool("multiStatements=true&completion_type=2")) // which is RELEASE
	must(s.T, errOf(store.Create(s.Context(), "k", value, time.Hour)))
	s.begin(`SELECT * FROM dedup_records WHERE record_key = 'k' FOR UPDATE`)
	if got := fmt.Sprint(batchtest.Outcomes(batchtest.To(store)(s.Context(), create("k"), create("other")))); got != "[failed new]" {
		s.Errorf("the batch gave %s", got)
	}
	var seen []string
	for statement := range endings.Range {
		seen = append(seen, statement.(string))
	}
	slices.Sort(seen)
	if !slices.Equal(seen, []string{"COMMIT", "ROLLBACK"}) {
		s.Errorf("transactions ended with %q", seen)
	}
}

// The server has the least max_allowed_packet that the audit accepts.
func largestBatchFits(s *site) {
	store, old := s.open(), bytes.Repeat([]byte{'\''}, backend.MaxValue)
	must(s.T, errOf(store.Create(s.Context(), "large", old, time.Hour)))
	ops := []dispatch.Op{{Kind: dispatch.Swap, Key: "large", Old: old, Value: bytes.Repeat([]byte{0}, backend.MaxValue), TTL: time.Hour}}
	for i := range 255 {
		ops = append(ops, batchtest.Op(dispatch.Swap, fmt.Sprintf("%0200d", i)))
	}
	for _, call := range batchtest.To(store)(s.Context(), ops...) {
		must(s.T, call.Err)
	}
	s.wantRecord(store, "large", strings.Repeat("\x00", backend.MaxValue))
}

func rowsAloneAreNoAnswer(s *site) {
	proxy, marker := testserver.NewProxy(s.T, s.addr), []byte("the last column of the last row")
	var cut atomic.Pointer[testserver.Conn]
	proxy.FilterReplies(func(c *testserver.Conn, reply []byte) []byte {
		if c == cut.Load() {
			return nil
		}
		_, rest, found := bytes.Cut(reply, marker)
		if !found {
			return reply
		}
		cut.Store(c)
		time.AfterFunc(100*time.Millisecond, c.Cut)
		// One more packet ends the rows. It has a header of four bytes, which starts with its length.
		return reply[:len(reply)-len(rest)+4+int(rest[0])]
	})
	// The key is taken, since the Create of a fresh one reads no rows.
	must(s.T, errOf(s.open().Create(s.Context(), "k", marker, time.Hour)))
	if current, err := s.via(proxy.Addr).open().Create(s.Context(), "k", value, time.Hour); err == nil {
		s.Errorf("Create = %q", current)
	}
}

func lockedRowFailsNoOtherCall(s *site) {
	send := batchtest.To(s.open())
	s.begin(`INSERT INTO dedup_records VALUES ('b', 'v', '2999-01-01')`)
	// This is to tell the store's limit from the server's own.
	ctx, cancel := context.WithTimeout(s.Context(), 40*time.Second)
	defer cancel()
	if got := fmt.Sprint(batchtest.Outcomes(send(ctx, create("a"), create("b"), create("c")))); got != "[new failed new]" {
		s.Errorf("the batch gave %s", got)
	}
}

// The server goes on waiting for the row after its client has left.
func abandonedWaitCountsAgainstThePool(s *site) {
	proxy := testserver.NewProxy(s.T, s.addr)
	var first atomic.Pointer[testserver.Conn]
	proxy.FilterRequests(func(c *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("contested")) {
			first.CompareAndSwap(nil, c)
		}
		return request
	})
	store := storetest.OpenStore(s.T, s.via(proxy.Addr).url()+"&pool_max_conns=1")
	s.begin(`INSERT INTO dedup_records VALUES ('contested', 'rival', '2999-01-01')`)
	outcome := make(chan error, 1)
	go func() { outcome <- errOf(store.Create(s.Context(), "contested", value, time.Hour)) }()
	s.awaitWaiters(1)
	first.Load().Cut()
	if err := <-outcome; err == nil {
		s.Error("a call whose connection was cut got an answer")
	}
	ctx, cancel := context.WithTimeout(s.Context(), 200*time.Millisecond)
	defer cancel()
	_, _ = store.Create(ctx, "contested", value, time.Hour) // it fails, whether it is sent or not
	var waiters int
	must(s.T, s.admin.QueryRow(`SELECT count(*) FROM information_schema.processlist
		WHERE db = DATABASE() AND id <> CONNECTION_ID() AND info LIKE '%INSERT INTO dedup_records%'`).Scan(&waiters))
	if waiters > 1 {
		s.Errorf("%d transactions of a pool of 1 wait for the row", waiters)
	}
}

func duplicatesOutlastARollback(s *site) {
	stores := []backend.Store{s.open(), s.open(), s.open()}
	rival := s.begin(`INSERT INTO dedup_records VALUES ('k', 'rival', '2999-01-01')`)
	answers := make([]string, len(stores))
	var wg sync.WaitGroup
	for i, store := range stores {
		wg.Go(func() {
			current, err := store.Create(s.Context(), "k", fmt.Append(nil, i), time.Hour)
			if answers[i] = string(current); err != nil {
				s.Error(err)
			}
		})
	}
	s.awaitWaiters(len(stores))
	time.Sleep(1500 * time.Millisecond) // a lone call outlasts the limit of a batch's wait
	s.awaitWaiters(len(stores))
	must(s.T, rival.Rollback())
	wg.Wait()
	if got := strings.Join(answers, ""); got != "000" && got != "111" && got != "222" {
		s.Errorf("the answers are %q", answers)
	}
}

// A statement's clock stands still at its start. This session's is that of a Swap which began just in time.
func lateSwapRevivesNothing(s *site) {
	store := s.open()
	s.exec(`INSERT INTO dedup_records VALUES ('k', 'v', UTC_TIMESTAMP())`)
	s.wantRecord(store, "k", "")
	late := s.borrow(s.pool(fmt.Sprint("timestamp=", time.Now().Add(-time.Hour).Unix())))
	if current, err := late.Swap(s.Context(), "k", value, value, 2*time.Hour); current != nil || err != nil {
		s.Errorf("Swap = %q, %v", current, err)
	}
	if current, err := late.Create(s.Context(), "k", []byte("next"), 2*time.Hour); string(current) != "next" {
		s.Errorf("Create = %q, %v", current, err)
	}
}

func frozenClientLosesItsLocks(s *site) {
	store, proxy := s.open(), testserver.NewProxy(s.T, s.addr)
	frozen := make(chan struct{})
	var wrote bool
	proxy.FilterRequests(func(c *testserver.Conn, request []byte) []byte {
		if wrote = wrote || bytes.Contains(request, []byte("'k'")); wrote && bytes.HasSuffix(request, []byte("COMMIT")) {
			wrote = false
			close(frozen)
			<-c.Context().Done()
		}
		return request
	})
	db := s.via(proxy.Addr).pool("")
	db.SetMaxOpenConns(1)
	outcome := make(chan error)
	go func() { outcome <- errOf(s.borrow(db).Create(s.Context(), "k", []byte("frozen"), time.Hour)) }()
	<-frozen
	if current, err := store.Create(s.Context(), "k", value, time.Hour); !bytes.Equal(current, value) {
		s.Fatalf("Create = %q, %v", current, err)
	}
	if err := <-outcome; err == nil {
		s.Error("the frozen client was told that it won")
	}
}

func renewalsPassAJam(s *site) {
	batchtest.Jammed(s.T, 8, func(inspect func([]byte)) backend.Store {
		proxy := testserver.NewProxy(s.T, s.addr)
		proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
			inspect(request)
			return request
		})
		return storetest.OpenStore(s.T, s.via(proxy.Addr).url())
	})
}

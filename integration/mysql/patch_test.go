package mysql_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/storetest"
)

func TestAJournalThatOutgrowsThePacketIsKept(t *testing.T) {
	t.Parallel()
	server := testserver.StartMySQL(t, testserver.Options{Config: []string{"max-allowed-packet=64K", "sql-mode="}})
	g := storetest.Open(t, testserver.MySQLAt(server.Addr)+"?timeout=3s")
	_, err := g.Once(t.Context(), "k", func(ctx context.Context) (err error) {
		for i := 0; i < 4 && err == nil; i++ {
			_, err = dedup.Step(ctx, fmt.Sprint(i), func(context.Context, dedup.StepInfo) ([]byte, error) { return make([]byte, 20_000), nil })
		}
		return err
	}, dedup.Resumable())
	if !strings.Contains(fmt.Sprint(err), "max_allowed_packet") {
		t.Errorf("the step that did not fit gave %v", err)
	}
	if progress, err := dedup.Peek[[]byte](t.Context(), g, "k"); err != nil || len(progress.Steps) != 4 {
		t.Errorf("the journal has %v, %v", progress.Steps, err)
	}
}

// The server has answered, so the store need not ask whether it still runs the transaction.
func TestAPatchThatOutgrowsThePacketFreesItsSlot(t *testing.T) {
	t.Parallel()
	s := startSite(t, "max-allowed-packet=64K", "sql-mode=")
	proxy := testserver.NewProxy(t, s.addr)
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("processlist")) {
			t.Error("the store takes the transaction for abandoned")
		}
		return request
	})
	store := storetest.OpenStore(t, s.via(proxy.Addr).url()+"&pool_max_conns=1")
	body := make([]byte, 40_000)
	from, to := patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body, body}
	must(t, errOf(store.Create(t.Context(), "k", from.Join(), time.Hour)))
	grow := dispatch.Op{Kind: dispatch.Swap, Key: "k", Old: from.Head(), Value: to.Head(), Patch: patch.Between(from, to), TTL: time.Hour}
	if err := batchtest.To(store)(t.Context(), grow)[0].Err; !strings.Contains(fmt.Sprint(err), "max_allowed_packet") {
		t.Errorf("the patch gave %v", err)
	}
	s.wantRecord(store, "k", string(from.Join()))
}

package mysql_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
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

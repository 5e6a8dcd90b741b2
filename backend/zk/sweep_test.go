package zk

import (
	"slices"
	"testing"
	"time"

	gozk "github.com/go-zookeeper/zk"
)

func TestSweepDue(t *testing.T) {
	now := time.UnixMilli(1e12)
	for name, c := range map[string]struct {
		survivors string
		children  int32
		swept     time.Duration // ago
		want      bool
	}{
		"empty":                  {"", 0, time.Hour, false},
		"never swept":            {"", 1, 0, true},
		"resting":                {"1000", 2000, 255 * time.Second, false},
		"rested":                 {"1000", 1000, 256 * time.Second, true},
		"doubled":                {"1000", 2001, 0, true},
		"our clock is far ahead": {"1000", 1000, 24 * time.Hour, true},
		"our clock is far back":  {"1000", 1000, -24 * time.Hour, true},
	} {
		stat := &gozk.Stat{NumChildren: c.children, Mtime: now.Add(-c.swept).UnixMilli()}
		if got := sweepDue([]byte(c.survivors), stat, now); got != c.want {
			t.Errorf("%s: due = %v", name, got)
		}
	}
}

func TestNextBatchSize(t *testing.T) {
	nodes := func(count, size int) []*node {
		return slices.Repeat([]*node{{value: make([]byte, size)}}, count)
	}
	for name, c := range map[string]struct {
		size int
		read []*node
		want int
	}{
		"it doubles on small values": {4, nodes(4, 100), 8},
		"up to its limit":            {128, nodes(128, 100), 128},
		"a shard's short last batch": {128, nodes(3, 100), 128},
		"large values":               {128, nodes(128, 500<<10), 2},
		"never nothing":              {1, nodes(1, 1<<20), 1},
		"all were gone":              {16, nil, 16},
	} {
		if got := nextBatchSize(c.size, c.read); got != c.want {
			t.Errorf("%s: %d, want %d", name, got, c.want)
		}
	}
}

func TestABacklogIsInProportionToTheLiveRecords(t *testing.T) {
	for found, want := range map[tally]bool{
		{live: 0, removed: 128}: false, {live: 0, removed: 129}: true,
		{live: 1000, removed: 2128}: false, {live: 1000, removed: 2129}: true,
	} {
		if got := found.showsBacklog(); got != want {
			t.Errorf("%+v shows a backlog: %t", found, got)
		}
	}
}

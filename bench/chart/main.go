// Chart draws Acquire beside each store's usual lock, from the ratios that the benchmarks have noted.
//
//	go run ./chart RATIOS SVG
package main

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"text/template"
)

//go:embed chart.svg.tmpl
var layout string

// The chart has a group of bars for each of these, and in it a bar for each number of callers.
var (
	stores = []struct{ benchmark, name, peer string }{
		{"BenchmarkRedisAcquire", "Redis", "SETNX"},
		{"BenchmarkPostgresAcquire/direct", "PostgreSQL", "INSERT"},
		{"BenchmarkMySQLAcquire/direct", "MariaDB", "INSERT"},
		{"BenchmarkSQLiteAcquire", "SQLite", "INSERT"},
		{"BenchmarkEtcdAcquire", "etcd", "Mutex.TryLock"},
		{"BenchmarkZooKeeperAcquire", "ZooKeeper", "zk.NewLock"},
	}
	callerCounts = []int{1, 8, 64, 256}
)

// These are in pixels, and fit the template.
const (
	plotHeight = 200
	groupWidth = 140
	barWidth   = 30
)

type measurement struct {
	Benchmark, Contender string
	Callers              int
}

type chart struct {
	Groups  []group
	Callers []int
	Even    float64 // the height of a ratio of 1
}

type group struct {
	X          int
	Name, Peer string
	Bars       []bar
}

type bar struct {
	X             int
	Ratio, Height float64
}

var errIncomplete = errors.New("the chart stays as it is")

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: chart RATIOS SVG")
	}
	if err := draw(os.Args[1], os.Args[2]); errors.Is(err, errIncomplete) {
		fmt.Println(err)
	} else if err != nil {
		log.Fatal(err)
	}
}

func draw(from, to string) error {
	lines, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	ratios := map[measurement]float64{}
	for line := range strings.Lines(string(lines)) {
		var noted struct {
			measurement
			Ratio float64
		}
		if err := json.Unmarshal([]byte(line), &noted); err != nil {
			return err
		}
		ratios[noted.measurement] = noted.Ratio
	}
	c, err := arrange(ratios)
	if err != nil {
		return err
	}
	var svg strings.Builder
	if err := template.Must(template.New("").Parse(layout)).Execute(&svg, c); err != nil {
		return err
	}
	return os.WriteFile(to, []byte(svg.String()), 0o644)
}

func arrange(ratios map[measurement]float64) (chart, error) {
	c, highest := chart{Callers: callerCounts}, 1.0
	for i, store := range stores {
		g := group{X: i * groupWidth, Name: store.name, Peer: store.peer}
		for j, callers := range callerCounts {
			ratio, measured := ratios[measurement{store.benchmark, "Acquire", callers}]
			if !measured {
				return chart{}, fmt.Errorf("%w, since %s has not run with %d callers", errIncomplete, store.benchmark, callers)
			}
			g.Bars, highest = append(g.Bars, bar{X: j * barWidth, Ratio: ratio}), max(highest, ratio)
		}
		c.Groups = append(c.Groups, g)
	}
	c.Even = plotHeight / highest
	for _, g := range c.Groups {
		for j := range g.Bars {
			g.Bars[j].Height = g.Bars[j].Ratio * c.Even
		}
	}
	return c, nil
}

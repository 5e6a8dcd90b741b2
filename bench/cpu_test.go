package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// A cpuReading has the CPU time so far of each thread of this process and its descendants, which are the local servers.
// It is empty where there is no /proc, as outside Linux.
//
// Portable ways to ask about another process count in steps of 10 ms, which is too coarse for a turn.
type cpuReading map[string]time.Duration

func readCPU() cpuReading {
	reading := cpuReading{}
	reading.addFamilyOf(strconv.Itoa(os.Getpid()))
	return reading
}

// addFamilyOf ignores errors, which mean that a thread has just ended.
func (r cpuReading) addFamilyOf(pid string) {
	threads, _ := filepath.Glob("/proc/" + pid + "/task/*")
	for _, thread := range threads {
		var used time.Duration
		stats, _ := os.ReadFile(thread + "/schedstat")
		if _, err := fmt.Sscan(string(stats), &used); err == nil {
			r[thread] = used
		}
		children, _ := os.ReadFile(thread + "/children")
		for child := range strings.FieldsSeq(string(children)) {
			r.addFamilyOf(child)
		}
	}
}

// since returns the CPU time that was used between two readings, by threads that are alive at the second.
func (r cpuReading) since(earlier cpuReading) (used time.Duration) {
	for thread, total := range r {
		used += total - earlier[thread]
	}
	return used
}

// Package integration is the root of a module that nobody imports. It holds the test
// servers and every test that needs one, so that their dependencies stay out of the
// go.sum of those who use dedup. docs/internals/testing.md says how to run them.
//
// The module is needed because a user's go mod tidy downloads what the tests of each imported package need.
//
// Some of these tests build and run programs. Go's test cache does not see those, so pass -count=1.
//
// In the package examples, the flag -screenshot FILE renews the README's picture.
package integration

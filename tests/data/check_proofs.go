// Checks receipts and consistency proofs with Go's own transparency log packages.
// It reads one JSON object, prints how many it checked, and panics at the first that fails.
package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func hashes(lines []string) (parsed []tlog.Hash) {
	for _, line := range lines {
		parsed = append(parsed, must(tlog.ParseHash(line)))
	}
	return parsed
}

func main() {
	var input struct {
		Key      string
		Receipts []string
		Pairs    []struct {
			Old, New string
			Proof    []string
		}
	}
	check(json.NewDecoder(os.Stdin).Decode(&input))
	verifiers := note.VerifierList(must(note.NewVerifier(input.Key)))
	open := func(checkpoint string) (int64, tlog.Hash) {
		lines := strings.Split(must(note.Open([]byte(checkpoint), verifiers)).Text, "\n")
		return must(strconv.ParseInt(lines[1], 10, 64)), must(tlog.ParseHash(lines[2]))
	}

	for _, receipt := range input.Receipts {
		head, checkpoint, _ := strings.Cut(receipt, "\n\n")
		lines := strings.Split(head, "\n")
		leaf := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra ")))
		index := must(strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64))
		size, root := open(checkpoint)
		check(tlog.CheckRecord(hashes(lines[3:]), size, root, index, tlog.RecordHash(leaf)))
	}
	for _, pair := range input.Pairs {
		oldSize, oldRoot := open(pair.Old)
		newSize, newRoot := open(pair.New)
		check(tlog.CheckTree(hashes(pair.Proof), newSize, newRoot, oldSize, oldRoot))
	}
	fmt.Println(len(input.Receipts) + len(input.Pairs))
}

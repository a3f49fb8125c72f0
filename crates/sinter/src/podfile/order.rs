//! Puts programs in start order.

use std::collections::{BTreeSet, HashMap};

use super::Entry;
use super::source::Mistake;
use super::value::{Value, suggest};

/// Sorts programs, each with the names in its `after`, so that each follows those. Otherwise the file's order stays.
pub fn sort(programs: Vec<(Entry, Vec<Value>)>) -> Result<Vec<Entry>, Mistake> {
    let needs = resolve(&programs)?;
    let mut dependants = vec![Vec::new(); programs.len()];
    for (index, needed) in needs.iter().enumerate() {
        needed.iter().for_each(|need| dependants[*need].push(index));
    }
    let mut missing: Vec<_> = needs.iter().map(Vec::len).collect();
    let mut free: BTreeSet<_> = (0..programs.len()).filter(|index| missing[*index] == 0).collect();
    let (mut places, mut placed) = (vec![None; programs.len()], 0);
    while let Some(index) = free.pop_first() {
        places[index] = Some(placed);
        placed += 1;
        for &dependant in &dependants[index] {
            missing[dependant] -= 1;
            free.extend((missing[dependant] == 0).then_some(dependant));
        }
    }
    if let Some(stuck) = places.iter().position(Option::is_none) {
        return Err(cycle(&programs, &needs, &places, stuck));
    }
    let mut sorted: Vec<_> = programs.into_iter().map(|(entry, _)| entry).enumerate().collect();
    sorted.sort_by_key(|(index, _)| places[*index]);
    Ok(sorted.into_iter().map(|(_, entry)| entry).collect())
}

/// For each program, the indexes of those that it is after.
fn resolve(programs: &[(Entry, Vec<Value>)]) -> Result<Vec<Vec<usize>>, Mistake> {
    let names: Vec<_> = programs.iter().map(|(entry, _)| entry.name.as_str()).collect();
    let indexes: HashMap<_, _> = names.iter().copied().zip(0..).collect();
    let find = |value: &Value| {
        let name = value.string()?;
        let unknown = || value.mistake(format!("there is no program `{name}`"), suggest(name, &names));
        indexes.get(name).copied().ok_or_else(unknown)
    };
    programs.iter().map(|(_, after)| after.iter().map(find).collect()).collect()
}

/// Follows programs that have no place from `stuck`, until one comes round again.
fn cycle(programs: &[(Entry, Vec<Value>)], needs: &[Vec<usize>], places: &[Option<usize>], stuck: usize) -> Mistake {
    let (mut path, mut visited) = (vec![stuck], vec![None; programs.len()]);
    let mut current = stuck;
    loop {
        visited[current] = Some(path.len() - 1);
        let item = needs[current].iter().position(|need| places[*need].is_none()).unwrap_or_default();
        let next = needs[current][item];
        path.push(next);
        if let Some(start) = visited[next] {
            let names: Vec<_> = path[start..].iter().map(|index| programs[*index].0.name.as_str()).collect();
            let problem = format!("`after` has a cycle: {}", names[..names.len().min(20)].join(" -> "));
            return programs[current].1[item].mistake(problem, "remove this, or another step of the cycle");
        }
        current = next;
    }
}
